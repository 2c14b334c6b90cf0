name: skew_reverse_kl
beta: null
_target_: null
