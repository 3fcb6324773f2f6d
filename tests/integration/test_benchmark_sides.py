"""Each side of the speed benchmark reaches into its trainer, so a change there could end its completions elsewhere."""

import pytest
import torch

from benchmarks.speed.breakdown import seconds_by_part
from benchmarks.speed.sides import FILLER, Side
from benchmarks.speed.works import GROUP, Work
from conformance.fixtures.models import saved_model
from neuron_impl.kernels import onednn
from scenarios.kinds import Model


class TinyWork(Work):
    def rows(self, tokenizer, rollouts):
        return [{"prompt": " ".join(["w9"] * length)} for length in self.prompt_lengths * rollouts]


@pytest.mark.parametrize(
    "run", [Side.trl, Side.reference, lambda side: side.static("eager")], ids=["trl", "reference", "static"]
)
@pytest.mark.parametrize("updates", [1, 2])
def test_a_side_samples_the_lengths_of_its_work_and_times_that(run, updates, tmp_path):
    work, logs = TinyWork("tiny", (3, 5), longest=6, shortest=2, options={"num_iterations": updates}), []
    options = work.config(1, bf16=False) | {"output_dir": str(tmp_path), "use_cpu": True}
    side = Side(work, saved_model(Model(vocabulary=FILLER + 1))[0], options, 1, logs.append)
    run(side)
    assert side.lengths == work.lengths()
    assert side.sampling_seconds > 0
    assert [log["num_tokens"] for log in logs] == [sum(side.lengths) + GROUP * sum(work.prompt_lengths)]


def test_a_peer_with_no_warm_up_begins_with_the_first_rollout_that_is_timed(tmp_path):
    class Growing(Work):
        def rows(self, tokenizer, rollouts):
            return [{"prompt": " ".join(["w9"] * length)} for length in (3, 5)]

    work, logs = Growing("tiny", (0,), longest=2), []
    options = work.config(1, bf16=False) | {"output_dir": str(tmp_path), "use_cpu": True}
    Side(work, saved_model(Model(vocabulary=FILLER + 1))[0], options, 2, logs.append, first_rollout=1).trl()
    assert [log["num_tokens"] for log in logs] == [GROUP * (5 + 2)]


@pytest.mark.skipif(not onednn.is_usable(torch.device("cpu")), reason="The products that it times are oneDNN's.")
def test_the_breakdown_finds_each_part_of_a_step_and_counts_none_twice():
    work = TinyWork("tiny", (3, 5), longest=6, shortest=2)
    seconds = seconds_by_part(work, saved_model(Model(vocabulary=FILLER + 1))[0])
    assert [part for part, spent in seconds.items() if spent <= 0] == []
    assert len(seconds) == 8
