name: skew_kl
beta: null
_target_: null
