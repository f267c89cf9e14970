format: 1
training: {fitted_on: [], constants: {}}
