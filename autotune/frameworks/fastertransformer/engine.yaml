title: FasterTransformer
continuous: false
paged: false
whole_prefill: true
