name: none
layers: null
