title: the built-in decoder
continuous: false
paged: false
aliases: [torch]
