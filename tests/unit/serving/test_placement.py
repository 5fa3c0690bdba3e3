import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuning_sdk.errors import InvalidRequestError
from tuning_sdk.placement import FIRST_PORT, allocate_replicas, read_hostfile

HOSTS = {"worker-1": 4, "worker-2": 3}


def places(replicas):
    return [(replica.hostname, replica.gpu_indices) for replica in replicas]


def test_a_hostfile_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "hostfile"
    path.write_bytes("\ufeff# two hosts\r\n\r\n  worker-1\tslots=4  # fast\r\nworker-2 slots = 3".encode())
    assert list(read_hostfile(path).items()) == list(HOSTS.items())
    assert places(allocate_replicas(str(path), tensor_parallel=2, replica_num=3)) == [
        ("worker-1", [0, 1]),
        ("worker-1", [2, 3]),
        ("worker-2", [0, 1]),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "lists no hosts"),
        ("a slots=1\nb 4\n", "line 2 should look like"),
        ("a slots=-1\n", "line 1 should look like"),
        ("a slots=1\n\nA slots=2\n", 'line 3: "A" is already listed, as "a"'),
        ("localhost slots=1\n127.0.0.1 slots=1\n", "already listed"),
        ("$(reboot) slots=1\n", "not a host name"),
        ("-oProxyCommand slots=1\n", "not a host name"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="huge"),
    ],
)
def test_a_faulty_hostfile_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "hostfile").write_text(text)
    with pytest.raises(InvalidRequestError, match=message):
        allocate_replicas(tmp_path / "hostfile")


@pytest.mark.parametrize(
    ("device_map", "tensor_parallel", "expected"),
    [
        ("auto", 2, [("worker-1", [0, 1])]),
        (3, 1, [("worker-1", [3])]),
        ([2, 0], 2, [("worker-1", [2, 0])]),
        ([[0, 1], [2, 3]], 2, [("worker-1", [0, 1]), ("worker-1", [2, 3])]),
        ({"worker-2": [[1, 2]], "worker-1": [[0, 3]]}, 2, [("worker-2", [1, 2]), ("worker-1", [0, 3])]),
    ],
)
def test_all_five_forms_of_device_map(device_map, tensor_parallel, expected):
    assert places(allocate_replicas(HOSTS, tensor_parallel=tensor_parallel, device_map=device_map)) == expected


def test_a_map_without_hosts_means_this_machine_where_it_is_listed():
    assert places(allocate_replicas({"worker-1": 2, "localhost": 2}, device_map=1)) == [("localhost", [1])]


def test_devices_in_use_are_passed_over():
    replicas = allocate_replicas({"localhost": 5}, 2, 2, taken_devices=[("127.0.0.1", 1), ("elsewhere", 0)])
    assert places(replicas) == [("localhost", [0, 2]), ("localhost", [3, 4])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": 1, "taken_devices": [("worker-1", 1)]}, "already in use"),
        ({"replica_num": 7, "taken_devices": [("worker-1", 1)]}, "7 slots, 1 of them in use"),
        ({"tensor_parallel": 2, "replica_num": 4}, "Too few slots.*room for 3"),
        ({"tensor_parallel": 7}, "Too few slots.*room for 0"),
        ({"device_map": {"worker1": [[0]]}}, 'not in the hostfile. Did you mean "worker-1"'),
        ({"device_map": [0, 1]}, "needs groups of 1"),
        ({"device_map": [[0], [0]]}, "device 0 of worker-1 twice"),
        ({"device_map": [1, 1], "tensor_parallel": 2}, "device 1 of worker-1 twice"),
        ({"device_map": {"worker-1": [[0]], "WORKER-1": [[0]]}}, "twice"),
        ({"device_map": {"worker-2": [[3]]}}, "device 3 of worker-2, which has 3 slots"),
        ({"device_map": [[0], [1]], "replica_num": 1}, "has 2 groups"),
        ({"device_map": [[0]], "replica_num": 2}, "has 1 groups"),
        ({"device_map": -1}, "device_map should be"),
        ({"device_map": True}, "device_map should be"),
        ({"device_map": "balanced"}, "device_map should be"),
        ({"device_map": [0, [1]]}, "device_map should be"),
        ({"device_map": []}, "names no devices"),
        ({"replica_num": 0}, "replica_num should be greater than 0"),
        ({"replica_num": 2, "first_port": 65520}, "room for 1"),
    ],
)
def test_an_impossible_placement_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        allocate_replicas(HOSTS, **arguments)


def check_nothing_is_shared(replicas, slots, size, taken=frozenset()):
    devices = [(replica.hostname, index) for replica in replicas for index in replica.gpu_indices]
    ports = [port for replica in replicas for port in replica.ports]
    assert len(set(devices)) == len(devices) == len(replicas) * size
    assert all(0 <= index < slots[host] for host, index in devices)
    assert len(set(ports)) == len(ports)
    assert not taken & set(ports)


hosts = st.dictionaries(st.sampled_from("abcde"), st.integers(0, 8), min_size=1)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(hosts, st.integers(1, 4), st.integers(1, 12), st.sets(st.integers(FIRST_PORT, FIRST_PORT + 200), max_size=8))
def test_auto_never_gives_out_a_device_or_port_twice(slots, size, count, taken):
    arguments = {"tensor_parallel": size, "replica_num": count, "port_is_free": lambda port: port not in taken}
    if sum(available // size for available in slots.values()) < count:
        with pytest.raises(InvalidRequestError, match="Too few slots"):
            allocate_replicas(slots, **arguments)
        return
    replicas = allocate_replicas(slots, **arguments)
    assert len(replicas) == count
    check_nothing_is_shared(replicas, slots, size, taken)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.data(), st.integers(1, 2))
def test_a_map_is_accepted_exactly_when_it_shares_nothing(data, size):
    slots = {"a": 8, "b": 6}
    groups = st.lists(st.lists(st.integers(0, 7), min_size=size, max_size=size), min_size=1, max_size=3)
    device_map = data.draw(st.dictionaries(st.sampled_from("ab"), groups, min_size=1))
    named = [(host, index) for host, lists in device_map.items() for group in lists for index in group]
    if len(set(named)) == len(named) and all(index < slots[host] for host, index in named):
        check_nothing_is_shared(allocate_replicas(slots, size, device_map=device_map), slots, size)
    else:
        with pytest.raises(InvalidRequestError):
            allocate_replicas(slots, size, device_map=device_map)
