name: jsd
beta: null
_target_: null
