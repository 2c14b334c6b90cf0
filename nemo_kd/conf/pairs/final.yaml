name: final
layers: null
