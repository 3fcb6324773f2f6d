"""Epochs, and the order of the rows."""

from ..generated.catalogue import named

SCENARIOS = [
    named("data/shuffled", "With shuffle_dataset, the rows do not come in the dataset's order.", "order=shuffled"),
    named("data/reshuffled", "Each epoch is shuffled anew.", "group=2,epochs=long,order=shuffled"),
    named("data/schedule-over-epochs", "A schedule is laid out over all the epochs.", "epochs=counted,schedule=linear"),
]
