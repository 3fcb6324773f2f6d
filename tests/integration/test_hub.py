"""Uploads and the model card, against a mock of the Hub."""

import hub as mock
import pytest
from helpers import neuron_trainer
from huggingface_hub import ModelCard

from neuron_impl.trainer.hub import HubError


@pytest.fixture
def hub():
    with mock.hub() as state:
        yield state


def pushing(tmp_path, **options):
    saving = {"output_dir": tmp_path / "tuned", "save_strategy": "steps", "save_steps": 1, "hub_always_push": True}
    return neuron_trainer(saving | {"push_to_hub": True, "hub_token": mock.TOKEN} | options)


def test_each_save_and_the_end_are_uploaded_with_a_card_and_nothing_private(hub, tmp_path):
    trainer = pushing(tmp_path, hub_private_repo=True, save_total_limit=1)
    trainer.train()
    trainer.push_to_hub(dataset_name="someone/sums", tags="maths")
    assert trainer.hub_model_id == "me/tuned" and hub.created["me/tuned"]["visibility"] == "private"
    assert [each[2] for each in hub.commits] == [
        *(f"Training in progress, step {n}" for n in (1, 2)),
        "End of training",
    ]
    files = hub.commits[-1][3]
    assert (
        files["model.safetensors"]
        == (tmp_path / "tuned/model.safetensors").read_bytes()
        != hub.commits[0][3]["model.safetensors"]
    )
    assert "training.png" in files and not [name for name in files if "/" in name or name.startswith((".", "compl"))]
    card = ModelCard(files["README.md"].decode())
    assert (card.data.datasets, card.data.tags[-2:]) == ("someone/sums", ["grpo", "maths"])
    assert "Training reward" in card.text and "model='me/tuned'" in card.text
    on_disk = [path for path in (tmp_path / "tuned").rglob("*") if path.is_file()]
    assert not [path for path in on_disk if mock.TOKEN.encode() in path.read_bytes() or "_upload" in str(path)]


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("end", set()), ("checkpoint", {"last-checkpoint"}), ("all_checkpoints", {"checkpoint-1", "checkpoint-2"})],
)
def test_the_strategy_says_which_checkpoints_go_and_save_model_uploads(strategy, folders, hub, tmp_path):
    trainer = pushing(tmp_path, hub_strategy=strategy, hub_model_id="team/model", hub_revision="trial")
    trainer.train()
    trainer.save_model(tmp_path / "final" if strategy == "end" else None)
    assert "model.safetensors" in hub.commits[-1][3]
    states = {name.partition("/")[0] for *_, files in hub.commits for name in files if name.endswith("run_state.json")}
    assert states == folders and {each[:2] for each in hub.commits} == {("team/model", "trial")}
    assert hub.commits[-1][2] == "Model save" and (len(hub.commits) == 1) == (strategy == "end")


def test_a_failed_upload_loses_nothing_and_the_next_goes_through(hub, tmp_path):
    hub.is_refusing = True
    with pytest.warns(UserWarning, match="Nothing was uploaded"):
        trainer = pushing(tmp_path)
        trainer.train()
        trainer.save_model()
    with pytest.raises(HubError, match=f"(?s)401.*saved in {tmp_path}") as caught:
        trainer.push_to_hub()
    assert mock.TOKEN not in str(caught.value) and (tmp_path / "tuned/checkpoint-2").is_dir()
    hub.is_refusing = False
    assert trainer.push_to_hub(blocking=False).result().oid == "0"


def test_names_in_the_card_stay_text(tmp_path):
    def reward(completions, **_):
        return list(range(len(completions)))

    reward.__name__ = "<img src=x>|[a](b)"
    neuron_trainer({"output_dir": tmp_path}, reward).create_model_card("x\n---\n# y")
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.model_name == "x\n---\n# y" and "# x --- # y\n" in card.text
    assert r"&lt;img src=x&gt;\|\[a\](b)" in card.text
