name: forward_kl
beta: null
_target_: null
