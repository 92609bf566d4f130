"""Publishing a run, finding it from the chain alone, and where its first model comes from."""

from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, GPT2Config

import sparseloco
from neurons.common.errors import Outage, UserError
from neurons.corpus import text
from neurons.corpus.prepare import Options, prepare
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.discovery import NoRun, RunFinder
from neurons.protocol.documents import canonical, read_signed, sign
from neurons.protocol.pointers import Pointer
from neurons.sandbox.subnet import OWNER
from neurons.storage import StoreError
from neurons.training import model
from neurons.training.dataset import Dataset
from tests.nodes.harness import LIMITS, Failing, Net, Through, corpus
from tests.owner.world import SMALL, World, planned


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "buckets")


def test_a_node_finds_the_run_from_the_chain_alone(world):
    with pytest.raises(NoRun, match=r"named no bucket.*gauntlet run create"):
        world.finder().run()
    run = world.publish().run
    assert world.finder().run().id == world.finder().run(f"{run.paths.run}@folder:owner").id == run.id
    assert len(Dataset.of(run, world.store("a")).held_out()) == 128
    with pytest.raises(NoRun):
        world.finder(netuid=2).run()
    with pytest.raises(Outage, match="check the id"):
        world.finder().run("0" * 16)
    with pytest.raises(UserError, match="--run takes"):
        world.finder().run("../tiny")


def test_a_second_run_needs_no_write_on_chain_and_the_same_one_no_write_at_all(world):
    first = world.publish()
    unwritable = Through(world.store(OWNER), write=Failing(lambda *_: True))
    again, second = world.publish(unwritable), world.publish(name="second", replace=True)
    assert [(p.was_current, p.committed) for p in (first, again, second)] == [
        (False, True),
        (True, False),
        (False, False),
    ]
    assert again.run.id == first.run.id != second.run.id == world.finder().run().id
    with pytest.raises(UserError, match="made the earlier run"):
        world.publish(replace=True)


@pytest.mark.parametrize("key", ["/tokenizer.json", "index.json", "/manifest.json", "-1.json"])
def test_a_stopped_upload_shows_nothing_and_resumes_without_the_shards(world, key):
    with pytest.raises(StoreError):
        world.publish(Through(world.store(OWNER), write=Failing(lambda name, _: name.endswith(key))))
    world.chain.advance(50)
    with pytest.raises(NoRun):
        world.finder().run()
    run = world.publish(
        Through(world.store(OWNER), write=Failing(lambda name, _: name.endswith(".shard")))
    ).run
    assert world.finder().run().id == run.id


def test_a_running_validators_vote_is_never_written_over(world):
    run = world.publish().run
    vote = run.commitment(Kind.VOTE, run.manifests.window(0), NO_DIGEST, "folder:owner")
    world.chain.commit(world.hotkey(OWNER), vote, 10**6)
    world.chain.advance(3)
    with pytest.raises(UserError, match="validates from another bucket"):
        world.publish(world.store("elsewhere"), name="second", replace=True)
    world.chain.advance(300)
    world.publish(world.store("elsewhere"), name="second", replace=True)
    assert world.finder().run().address == "folder:elsewhere"


def repoint(world, signer=OWNER, **changes):
    store, key = world.store(OWNER), world.finder().pointer_key
    pointer = read_signed(Pointer, store.path(store.address, key).read_bytes()).doc
    store.write(key, sign(pointer.model_copy(update=changes), world.key(signer)).data)


def test_only_the_owners_pointer_for_this_chain_counts(world):
    world.publish()
    repoint(world, "a", owner=world.hotkey("a"))
    with pytest.raises(NoRun):
        world.finder().run()
    repoint(world, owner=world.hotkey(OWNER), genesis="0" * 64)
    with pytest.raises(NoRun):
        world.finder().run()


@pytest.mark.parametrize("where", ["pointer", "pointer format", "amendments format", "commitment", "subnet"])
def test_a_newer_protocol_says_to_update(world, where):
    run, store = world.publish().run, world.store(OWNER)
    if where == "pointer":
        repoint(world, protocol=3)
    elif where == "commitment":
        world.chain.commit(world.hotkey(OWNER), b"G\x03" + bytes(60), 10**6)
        world.chain.advance(3)
    elif where == "subnet":
        world.chain.limits = replace(LIMITS, weights_version=3)
    else:
        kind = where.split()[0]
        key = world.finder().pointer_key if kind == "pointer" else run.paths.amendments
        following = {"pointer": 2, "amendments": 4}[kind]
        store.write(key, canonical({"body": {"kind": kind, "version": following}, "signature": ""}))
    with pytest.raises(UserError, match=r"newer protocol.*update Gauntlet"):
        world.finder().run()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Another architecture, with tied embeddings, saved in half precision."""
    folder = tmp_path_factory.mktemp("pretrained")
    sizes = GPT2Config(
        vocab_size=320,
        n_positions=32,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        num_labels=1,
    )
    AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).save_pretrained(folder)
    text.train_tokenizer(corpus().texts, 320).save(str(folder / "tokenizer.json"))
    return folder


def existing(**table):
    return {"model": {"config": None, **table}}


def test_a_run_starts_from_a_pretrained_model(world, pretrained):
    run = world.publish(**existing(pretrained=str(pretrained))).run
    theirs = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    assert run.manifest.first_model == sparseloco.model_hash(model.parameters(theirs))
    ours, tokens = model.build(run.manifest.model).eval(), Dataset.of(run, world.store("a")).held_out()[:2]
    model.overwrite(model.parameters(ours), model.parameters(theirs))
    assert torch.equal(model.sequence_losses(ours, tokens), model.sequence_losses(theirs, tokens))
    assert str(pretrained) not in run.signed.data.decode()


def test_a_pickled_model_is_never_opened(tmp_path, pretrained):
    for name in "config.json", "tokenizer.json":
        (tmp_path / name).write_bytes((pretrained / name).read_bytes())
    torch.save(AutoModelForCausalLM.from_pretrained(pretrained).state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="with safetensors weights"):
        planned(**existing(pretrained=str(tmp_path))).first_model()


def test_prepared_data_is_published_if_its_tokenizer_is_the_models(world, tmp_path, pretrained):
    (book := tmp_path / "book.txt").write_text("\n".join(corpus().texts), "utf-8")
    sizes = {"sequence_length": 24, "held_out": 8, "shard_sequences": 500}
    prepare([book], tmp_path / "same", Options(tokenizer=str(pretrained), **sizes))
    prepare([book], tmp_path / "other", Options(vocabulary=310, **sizes))

    def data(name):
        return {"data": SMALL["data"] | {"path": str(tmp_path / name)}}

    with pytest.raises(UserError, match="another tokenizer"):
        planned(**existing(pretrained=str(pretrained)), **data("other"))
    with pytest.raises(UserError, match="was prepared with 24"):
        planned(data=data("other")["data"] | {"sequence_length": 16})
    assert planned(**data("other")).model.config["vocab_size"] == 310
    run = world.publish(**existing(pretrained=str(pretrained)), **data("same")).run
    last = Dataset.of(run, world.store("a")).batch([run.manifest.data.sequences - 1])[0]
    assert Tokenizer.from_file(str(pretrained / "tokenizer.json")).decode(last.tolist())[
        2:-2
    ] in book.read_text("utf-8")


def test_a_run_starts_from_another_runs_checkpoint(tmp_path):
    net = Net(tmp_path / "old", "a").finish(6)
    _, older, latest = (saved.model for saved in net.nodes["v"].checkpoints.saved)
    finder = RunFinder(net.chain.connect(net.hotkey("a")), net.store("a"), 1)
    for table, wanted in [
        ({"from_run": str(tmp_path / "old")}, latest),
        ({"from_run": f"{net.run.id}@folder:owner"}, latest),
        ({"from_run": f"{net.run.id}@{tmp_path / 'old'}"}, latest),
        ({"from_run": str(tmp_path / "old"), "checkpoint": older[:8]}, older),
    ]:
        plan = planned(finder, **existing(**table))
        assert sparseloco.model_hash(plan.first_model()) == wanted
        assert (plan.model, plan.data.tokenizer) == (net.run.manifest.model, net.run.manifest.data.tokenizer)
    with pytest.raises(Outage, match="no bucket has a whole checkpoint"):
        planned(finder, **existing(from_run=str(tmp_path / "old"), checkpoint="0" * 64)).first_model()
