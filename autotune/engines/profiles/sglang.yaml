title: SGLang
quantises: [fp8]
