name: dynamic
hidden_weight: null
kd_loss_scale: null
