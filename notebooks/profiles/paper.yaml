# The papers' sizes on their own datasets. It needs a GPU and your own downloads.
profile: paper
corpus: opengf
window: 0
training_window: 0
tuning_window: 100
outlier_window: 1000
density_window: 0
grid_networks: [pointnet2, kpconv, randla, scf]
roof_widths: [10, 30, 50, 100, 200, 400]
width: 1.0
crop_points: 65536
batch_size: 4
steps: 50000
augmentation_probability: 0.0
validations: 100
validation_crops: 400
checkpoints: weights
coverage: 3.5
seed_steps: 50000
tuning_steps: 50000
tuning_rate: 1.0
region_steps: 10000
relief_steps: 0
hard_steps: 0
last_steps: 0
extended_steps: 0
relief_validations: 0
relief_validation_crops: 0
dataset: vaihingen
other_dataset: vaihingen
feature_dataset: dales
colour_dataset: luxembourg
feature_sets: [xyz, normalised, scan angle]
base_features: scan angle
feature_points: [1024, 2048, 4096]
feature_batch: 24
epochs: 50
pointnet_width: 1.0
control_width: 1.0
control_budget: 64000
control_seeds: 5
departures:
  - The filters are this project's, not TerraScan, PDAL, MCC-LIDAR and CloudCompare.
  - Besides Table 3's settings, each filter is tuned by an equal random search.
  - The paper gives few training settings, so each network has those of its reference code. Its file lists the exceptions.
  - All four networks train for the same steps and batch size, and vote in the same way.
  - Crops are centred in height, and are not augmented at test time.
  - The paper does not define its terrain rasters; ours are triangulated, at 1 m.
  - The paper does not give its four local areas' bounds; ours are chosen from the reference terrain.
  - The networks for Table 9's grids start from the 1 m weights.
  - ReliefNet is not the paper's. Until notebook 10 has trained it on OpenGF, it enters with its shipped weights.
  - The ISPRS samples come from the mirror or a download, and are left out if neither has them.
  - PointNet validates on Vaihingen's western fifth, not on a random fifth of its points.
  - Nurunnabi 2021 does not name its DALES and Luxembourg tiles; ours are the first by name, with their public labels.
  - Height above ground comes from SMRF, not LAStools. It, intensity and colour are rescaled, and z counts from a block's lowest point.
  - PointNet's batch normalisation keeps one momentum, its summary starts with small weights, and it validates on a fixed sample of blocks.
