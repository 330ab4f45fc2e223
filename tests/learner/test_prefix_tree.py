from itertools import combinations_with_replacement, pairwise

from hypothesis import given
from hypothesis import strategies as st

from tiltyard.learner.prefix_tree import pack_sequences, partition_sequences

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), max_size=12)


def count_prefixes(sequences):
    return len({sequence[: n + 1] for sequence in sequences for n in range(len(sequence))})


def test_nodes_are_in_depth_first_order():
    [tree] = pack_sequences([(1, 2, 4), (5,), (1, 2, 3), (1, 2)], max_node_count=9)
    assert tree.token_ids.tolist() == [1, 2, 3, 4, 5]
    assert tree.depths.tolist() == [0, 1, 2, 2, 0]
    assert tree.subtree_ends.tolist() == [4, 4, 3, 4, 5]


@given(SEQUENCES, st.integers(0, 30))
def test_each_sequence_is_in_one_tree_and_attends_only_to_itself(sequences, max_node_count):
    trees = pack_sequences(sequences, max_node_count)
    assert sorted(index for tree in trees for index in tree.paths) == list(range(len(sequences)))
    for tree in trees:
        tree_sequences = [sequences[index] for index in tree.paths]
        assert len(tree) == count_prefixes(tree_sequences)
        assert len(tree) <= max_node_count or len(tree) == max(map(len, tree_sequences))
        for sequence, path in zip(tree_sequences, tree.paths.values(), strict=True):
            for depth, node in enumerate(path):
                visible_nodes = [key for key in range(node + 1) if node < tree.subtree_ends[key]]
                assert tuple(tree.token_ids[visible_nodes]) == sequence[: depth + 1]
                assert tree.depths[node] == depth


@given(SEQUENCES, st.integers(1, 4))
def test_the_largest_partition_is_minimal_among_contiguous_partitions(sequences, partition_count):
    partitions = partition_sequences(sequences, 1000, partition_count)
    assert len(partitions) == partition_count
    assert sorted(i for partition in partitions for i in partition) == list(range(len(sequences)))
    sorted_sequences = sorted(sequences)
    expected = min(
        max(count_prefixes(sorted_sequences[a:b]) for a, b in pairwise((0, *bounds, None)))
        for bounds in combinations_with_replacement(range(len(sequences) + 1), partition_count - 1)
    )
    assert max(count_prefixes(sequences[i] for i in indices) for indices in partitions) == expected


def test_partitions_count_the_ancestors_that_micro_batches_duplicate():
    shared, unshared = [(0,) * 9 + (n,) for n in range(4)], [(n,) * 10 for n in (1, 2)]
    assert partition_sequences(shared + unshared, 1000, 2) == [[0, 1, 2, 3], [4, 5]]
    assert partition_sequences(shared + unshared, 10, 2) == [[0, 1, 2], [3, 4, 5]]
