title: a generic engine
ep: any
attention_dp: any
custom_all_reduce: true
