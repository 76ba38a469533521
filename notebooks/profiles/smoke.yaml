# Every cell's real code on tiny inputs, for tests. Its scores mean nothing.
profile: smoke
site_window: 60
window: 50
training_window: 30
trial_window: 40
search_budget: 2
isprs_window: 40
steps: 4
validations: 2
validation_crops: 2
batch_size: 2
width: 0.125
crop_points: 2048
block: 10
draws: 200
seeds: 2
seed_steps: 2
area_size: 20
outlier_shares: [0.0, 0.01]
outlier_window: 40
grids: [0.5, 1.5]
tuning_steps: 1
roof_widths: [10, 40]
roof_margin: 10
region_steps: 2
gallery: 2
relief_steps: 1
hard_steps: 1
relief_batch: 1
relief_validations: 1
relief_validation_crops: 1
ablation_steps: 1
rival_steps: 1
simulated_scenes: 0
hall_width: 40
fine_steps: 1
area_window: 16
block_sizes: [5]
batch_sizes: [2]
point_counts: [16]
base_batch: 4
base_points: 32
feature_batch: 4
feature_points: [32]
densities: [3]
budget: 8
pointnet_width: 0.0625
