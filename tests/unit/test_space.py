"""The space of generated cases: its axes, the pairs that the default run covers, and shrinking."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.api.known_failures import read_known
from conformance.api.lookup import scenario_named
from conformance.api.results import CannotRun
from conformance.checks.shrinking import shrunk
from neuron_impl.trl_options import HONOURED
from proofs.pairs import uncovered
from scenarios import CATALOGUE
from scenarios.generated.axes import AXES
from scenarios.generated.cases import completed, drawn, normalised, pairwise, parsed, written
from scenarios.generated.runs import run_of

# They take a server or tools, so named scenarios have them.
OF_A_SERVER = "use_vllm vllm_overlap vllm_request_timeout vllm_server_timeout vllm_sync"
OF_TOOLS = "max_tool_calling_iterations"
ON_NO_AXIS = {
    "It says where the run is made, which is the subject's choice.": "backend compiler use_cpu spmd_devices xla_replay "
    "capture_graphs tf32 full_determinism parallel_tools",
    "It is a flag of the server that a run starts.": "vllm_gpu_memory_utilization vllm_max_model_length vllm_python "
    "vllm_model_impl vllm_tensor_parallel_size",
    "It says what is uploaded or kept.": "push_to_hub hub_always_push hub_model_id hub_private_repo hub_revision "
    "hub_strategy hub_token load_best_model_at_end metric_for_best_model greater_is_better",
    "The oracle lacks it, so test_everyday_options.py alone has it.": "fp16 generation_kwargs repetition_penalty",
    "It says where the server is.": "vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_sync_dir",
    "It acts only when something has failed.": "ddp_timeout max_skipped_steps reward_failure reward_timeout "
    "vllm_max_gap try_largest_first verify_model tool_timeout",
    "It says where the log goes.": "disable_tqdm log_completions num_completions_to_print project report_to run_name "
    "save_logs trackio_bucket_id trackio_space_id trackio_static_space_id log_level log_level_replica "
    "log_unique_prompts",
    "A subject must report every step.": "logging_first_step logging_steps logging_strategy",
    "The job says when to save and resume.": "output_dir resume_from_checkpoint save_minutes save_only_model "
    "save_steps save_strategy save_total_limit",
    "The job says how to load.": "model_init_kwargs trust_remote_code",
    "It is another name for an option, or has no effect.": "vllm_importance_sampling_cap experimental",
}


def options_set_by(runs):
    return {name for run in runs for name in (*run.pinned, *run.tuning)}


def test_every_option_that_is_honoured_is_on_an_axis():
    on_axes = options_set_by(run_of({name: value}) for name, axis in AXES.items() for value in axis.values)
    assert HONOURED - on_axes == set(" ".join([OF_A_SERVER, OF_TOOLS, *ON_NO_AXIS.values()]).split())
    assert {*OF_A_SERVER.split(), OF_TOOLS} <= options_set_by(each.run for each in CATALOGUE.values())


def test_the_default_run_has_every_pair_of_values():
    assert not uncovered(pairwise()), "Run `python -m proofs.pairs`."
    assert uncovered(pairwise()[:-1])


def test_a_value_is_limited_only_by_values_of_earlier_axes():
    for index, axis in enumerate(AXES.values()):
        for value in axis.values.values():
            for other, allowed in value.only_with.items():
                assert other in list(AXES)[:index] and set(allowed) <= set(AXES[other].values)


def test_every_value_can_be_run_alone_and_is_drawn():
    seen = {each for index in range(3000) for each in drawn(0, index).items()}
    for name, axis in AXES.items():
        for value in list(axis.values)[1:]:
            assert normalised(completed({name: value}))[name] == value
            assert (name, value) in seen


@given(st.integers(0, 10**6), st.integers(0, 10**6))
def test_a_drawn_case_is_written_so_that_it_reads_back_and_makes_whole_batches(seed, index):
    case = drawn(seed, index)
    assert parsed(written(case)) == case == scenario_named(f"explored/{seed}-{index}").case
    run = run_of(case)
    completions = run.plainly().options["per_device_train_batch_size"] * run.micro_batches_per_rollout
    assert completions == run.prompts_per_rollout * run.options["num_generations"]
    assert run.steps >= 3 and run.prompts_per_rollout <= len(run.recording.prompt_words) - run.recording.held_out


@given(st.integers(0, 10**6), st.randoms(use_true_random=False))
def test_shrinking_ends_on_the_values_that_matter_and_on_what_they_need(index, random):
    case, tries = drawn(0, index), []
    culprits = dict(random.sample(sorted(case.items()), 2))
    smallest = shrunk(case, lambda each: tries.append(each) or culprits.items() <= each.items())
    assert culprits.items() <= smallest.items()
    for name in smallest.keys() - culprits:
        assert not culprits.items() <= normalised({key: smallest[key] for key in smallest if key != name}).items()
    assert len(tries) < 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("famly=gpt2", "'famly' is no axis. Did you mean family?"),
        ("family=gpt3", "'gpt3' is no value of family. Did you mean gpt2?"),
        ("family=", "'' is no value of family"),
        ("group=2,group=3", "The axis group is given twice"),
        ("family=gpt2,router_loss=option", "router_loss=option goes only with family=moe"),
        ("", "is empty"),
    ],
)
def test_a_case_that_is_wrongly_written_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        parsed(text)
    (tmp_path / "known.yaml").write_text(f"case/{text}: It fails.")
    with pytest.raises(CannotRun, match=message):
        read_known(tmp_path / "known.yaml")


def test_a_case_gains_what_its_values_need():
    assert parsed("reference=synced, clip") == {"passes": "2", "kl": "0.2", "reference": "synced", "clip": "narrow"}
    assert parsed("plain") == parsed("loss=dapo") == {}
