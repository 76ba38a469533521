"""Scene types for modern, dense surveys: city centres, repeated structures, closed vegetation and rock."""

from opengf_lib.datasets.simulator import city, landforms, sensor, structures, townscape, transport, vegetation
from opengf_lib.datasets.simulator.random_scenes import FeatureTable, SceneConfig

DENSITIES = (0.4, 35)  # pulses per square metre
NOISE: FeatureTable = [(sensor.add_noise_sheet, 0.06, 2)]
CITY: FeatureTable = [
    (landforms.add_street_levels, 0.12, 1),
    (city.add_city_grid, 1, 1),
    (transport.add_viaduct, 0.3, 3),
    (transport.add_car_park, 0.5, 2),
    *NOISE,
]
INTERCHANGE: FeatureTable = [(transport.add_earthwork, 0.6, 2), (transport.add_viaduct, 1, 3), *NOISE]
FARM: FeatureTable = [
    (structures.add_ridged_field, 0.3, 2),
    (structures.add_stockpiles, 0.12, 1),
    (structures.add_greenhouses, 0.2, 2),
    (structures.add_canopy_rows, 0.2, 2),
    (structures.add_solar_tables, 0.65, 2),
    *NOISE,
]
EARTH_YARD: FeatureTable = [
    (structures.add_ridged_field, 0.6, 3),
    (structures.add_stockpiles, 0.6, 1),
    (landforms.add_terraces, 0.3, 1),
    (landforms.add_levee, 0.4, 2),
    (townscape.add_terraced_lots, 0.15, 1),
    (landforms.add_knoll, 0.5, 3),
]
SCRUB: FeatureTable = [(vegetation.add_closed_canopy, 0.85, 1), (vegetation.add_understorey, 0.7, 1), *NOISE]
PLANTATION: FeatureTable = [
    (structures.add_ridged_field, 0.4, 2),
    (landforms.add_rough_ground, 0.8, 1),
    (vegetation.add_plantation, 1, 1),
    *NOISE,
]
ROCK: FeatureTable = [
    (landforms.add_outcrops, 1, 2),
    (landforms.add_rough_ground, 0.5, 1),
    (landforms.add_cliff, 0.4, 2),
    (landforms.add_knoll, 0.5, 3),
]
MIXED: FeatureTable = [(add_feature, probability / 4, 1) for add_feature, probability, _ in FARM + SCRUB + ROCK]
EXTENDED_SCENES = {
    "city centre": SceneConfig(
        0.33, (0.004, 0.2), 0.1, 0.4, 0.03, large_probability=0.05, features=CITY, densities=DENSITIES
    ),
    "interchange": SceneConfig(0.04, (0.004, 0.2), 0.3, 1, 0.2, houses=15, features=INTERCHANGE, densities=DENSITIES),
    "farm": SceneConfig(0.22, (0.004, 0.25), 0.2, 0.3, 0.01, houses=0.5, features=FARM, densities=DENSITIES),
    "earth yard": SceneConfig(0.1, (0.004, 0.2), 0.3, 0.6, 0.02, features=EARTH_YARD, densities=DENSITIES),
    # With fewer ground returns than this, a network learns to reject every steep, sparsely scanned surface.
    "scrub": SceneConfig(
        0.12,
        (0.1, 1.1),
        1,
        0.15,
        0.4,
        large_probability=0,
        features=SCRUB,
        densities=(5, 35),
        penetrations=(0.03, 0.4),
    ),
    "plantation": SceneConfig(
        0.05, (0.01, 0.6), 0.4, 0.3, 0, large_probability=0, features=PLANTATION, densities=DENSITIES
    ),
    "rock": SceneConfig(0.1, (0.03, 1.0), 1, 0.1, 0.3, large_probability=0, features=ROCK, densities=DENSITIES),
    "drone survey": SceneConfig(0.04, (0.01, 0.7), 0.8, 0.5, 0.3, houses=10, features=MIXED, densities=(50, 500)),
}
