# Whole sites, and the trainings that made the shipped weights. `make publish` commits this run.
profile: reference
window: 0
training_window: 0
outlier_window: 250
density_window: 400
steps: 0
validations: 20
validation_crops: 64
relief_steps: 0
hard_steps: 0
last_steps: 0
extended_steps: 0
relief_validations: 0
relief_validation_crops: 0
