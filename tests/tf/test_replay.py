"""A failure of a compiled `tf.function` is stored without values, and runs again."""

import pytest
import tensorflow as tf

from gpuemu_core.base.errors import UsageError
from gpuemu_tf import documents
from tests.adapters.counting import tally, validated
from tests.adapters.replaying import replayed
from tests.live.support import normal
from tests.tf.test_auto import needs_the_fault, once


@needs_the_fault
def test_a_closure_is_run_from_its_steps_and_its_weights_are_not_stored():
    table, frozen, seen = tf.Variable(normal(9, 8)), normal(8, 4, seed=1), tf.Variable(0.0)

    def model(ids):
        seen.assign_add(1)
        return tf.tanh(tf.gather(table, ids) @ frozen) * (1 + once())

    checked, stats = validated(tf.function(model, jit_compile=True))
    checked(tf.range(5))
    assert tally(stats) == (0, 1)
    status, said, stored = replayed()
    assert status == "fail" and "its steps, compiled afresh" in said
    assert "tensorContent" not in stored and seen.numpy() == 1


@pytest.mark.parametrize("kind", ["WriteFile", "ReadFile", "PyFuncStateless", "SaveV2", "TextLineDataset"])
def test_a_record_can_name_only_what_computes(kind):
    with pytest.raises(UsageError, match="not a step that a record may have"):
        documents.restored({"library": {}, "steps": [{"node": {"op": kind}, "of": []}]})
