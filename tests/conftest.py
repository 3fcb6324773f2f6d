import gc
import os

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["USE_TORCH_XLA"] = "0"  # Keeps TRL off XLA. Our own back end does not ask transformers.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

from hypothesis import settings

from conformance.subjects import compile_quickly

gc.set_threshold(100_000)
compile_quickly()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=600)  # --hypothesis-profile long
settings.load_profile("seeded")
