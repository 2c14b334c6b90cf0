name: minitron
layers: null
