"""These take over their process, and need a newer torch than torch-xla's. `nox -s conformance-stand-in` runs them."""

import os

from conformance import stand_in
from conformance.api.settings import STAND_IN, Settings

os.environ.update(Settings(device=STAND_IN, compiler="neuron").as_environment(), CUDA_VISIBLE_DEVICES="")
stand_in.install()
