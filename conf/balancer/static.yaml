name: static
kd_loss_scale: null
