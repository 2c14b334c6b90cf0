name: tvd
beta: null
_target_: null
