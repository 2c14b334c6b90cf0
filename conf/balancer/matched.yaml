name: matched
alpha: null
hidden_weight: null
