import pickle

import numpy as np

from tiltyard.records.adapter import Adapter


def test_an_adapter_round_trips_through_pickle_in_one_buffer():
    rng = np.random.default_rng(0)
    widths = {"q": (5, 3), "k": (3, 7), "v": (1, 1)}
    layers = {
        # B is transposed, as when it is read from a file with another layout.
        name: (
            rng.random((2, in_features), np.float32),
            rng.random((2, out_features), np.float32).T,
        )
        for name, (in_features, out_features) in widths.items()
    }
    buffers = []
    pickled = pickle.dumps(Adapter("base", 4.0, layers), protocol=5, buffer_callback=buffers.append)
    unpickled = pickle.loads(pickled, buffers=buffers)
    assert (len(buffers), unpickled.base_model, unpickled.alpha) == (1, "base", 4.0)
    assert list(unpickled.layers) == list(layers)
    np.testing.assert_equal(unpickled.layers, layers)
