format: 1
serving: {fitted_on: [], constants: {}}
