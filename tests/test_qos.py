"""Where the rbd_qos_* limits come from, and that they hold requests back. Unit tests judge the rates."""

import nbd as libnbd
import pytest

from support import KIB, Server, block, rbd, run, wait_for


def limits(server):
    return server.log().rpartition("QoS limits: ")[2].partition("\n")[0]


@pytest.mark.ceph16
def test_the_image_beats_the_pool_which_beats_the_configuration(name, cluster):
    run("ceph", "osd", "pool", "create", name, "1")
    rbd("create", spec := f"{name}/disk", "--size", "4M")
    rbd("config", "pool", "set", name, "rbd_qos_read_iops_limit", "2K")
    rbd("config", "pool", "set", name, "rbd_qos_write_iops_limit", "20")
    rbd("config", "image", "set", spec, "rbd_qos_write_iops_limit", "30")
    with Server(spec, "--id", "user", "--rbd-qos-iops-limit=1M", "--rbd-qos-read-iops-limit=1") as server:
        assert limits(server) == "iops 1000000, read_iops 2000, write_iops 30"


def test_a_limit_comes_and_goes_while_serving(name):
    rbd("create", name, "--size", "4M")
    with Server(name, "--exclusive") as server:
        client = server.connect()
        rbd("config", "image", "set", name, "rbd_qos_write_bps_limit", "1")
        wait_for(lambda: limits(server) == "write_bps 1", seconds=10)
        # These would take more than an hour each.
        cookies = [client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(number))), 0) for number in (1, 2)]
        client.flush()
        assert client.pread(4 * KIB, 0) == bytes(4 * KIB) and client.aio_in_flight() == 2
        rbd("config", "image", "remove", name, "rbd_qos_write_bps_limit")
        wait_for(lambda: client.poll(10) and not client.aio_in_flight())
        assert all(map(client.aio_command_completed, cookies)) and client.pread(4 * KIB, 0) == block(2)


def test_a_limit_does_not_hold_up_the_end(name, open_image):
    rbd("create", name, "--size", "4M")
    with Server(name, "--rbd-qos-write-bps-limit=1") as server:
        client = server.connect()
        client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(1))), 0)
        client.flush()
    with open_image(name) as image:
        assert image.read(0, 4 * KIB) == block(1)
