"""`nbd provision`, judged by stock rbd and by a YAML 1.1 reader such as kubectl has."""

import base64
import json
import re
import subprocess
import uuid

import pytest
import yaml

from support import MIB, NBD, Server, nbd, rbd, rbd_json, run


@pytest.fixture(scope="module")
def login(cluster):
    """The monitors, and the key of client.user."""
    monitor = re.search(r"v1:([\d.:]+)", run("ceph-conf", "--lookup", "mon_host"))[1]
    return monitor, run("ceph-authtool", "-p", "-n", "client.user", f"{cluster}/keyring").strip()


@pytest.fixture
def objects(login, name):
    """A Secret, a StorageClass and a claim."""
    monitor, key = login
    parameters = {"monitors": monitor, "adminId": "user", "adminSecretName": "admin", "adminSecretNamespace": "system",
                  "userId": "kube", "userSecretName": "no", "fsType": "xfs"}
    return [
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "admin", "namespace": "system"},
         "type": "kubernetes.io/rbd", "data": {"key": base64.b64encode(f"{key}\n".encode()).decode()}},
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "fast"},
         "provisioner": "kubernetes.io/rbd", "parameters": parameters, "mountOptions": ["noatime"]},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name, "namespace": "1e3"},
         "spec": {"accessModes": ["ReadWriteOnce"], "storageClassName": "fast",
                  "resources": {"requests": {"storage": "10G"}}}},
    ]


@pytest.fixture
def provision(tmp_path):
    """Runs the command on some objects or a text, on a machine that has no ceph.conf."""
    def runner(content, *flags, command="provision", **options):
        # PyYAML would leave 1e3 bare, which is a number to kubectl.
        text = content if isinstance(content, str) else yaml.dump_all(content).replace(" 1e3\n", " '1e3'\n")
        (tmp_path / "in.yaml").write_bytes(text.encode())
        return nbd(command, "-f", "in.yaml", *flags, cwd=tmp_path, env={"CEPH_CONF": "/dev/null"}, **options)
    return runner


@pytest.mark.ceph16
def test_a_claim_becomes_an_image_and_a_volume(objects, provision, login, name):
    text = provision(objects)
    volume = yaml.safe_load(text)
    image = volume["spec"]["rbd"]["image"]
    assert volume == {
        "apiVersion": "v1", "kind": "PersistentVolume",
        "metadata": {"name": f"pvc-{uuid.UUID(image.removeprefix('kubernetes-dynamic-pvc-'))}",
                     "annotations": {"pv.kubernetes.io/provisioned-by": "kubernetes.io/rbd"}},
        "spec": {"capacity": {"storage": "9537Mi"}, "accessModes": ["ReadWriteOnce"], "volumeMode": "Filesystem",
                 "storageClassName": "fast", "persistentVolumeReclaimPolicy": "Delete", "mountOptions": ["noatime"],
                 "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": "1e3", "name": name},
                 "rbd": {"monitors": [login[0]], "pool": "rbd", "image": image, "user": "kube", "fsType": "xfs",
                         "secretRef": {"name": "no", "namespace": "1e3"}}}}
    assert " 1e3\n" not in text and login[1] not in text
    info = rbd_json("info", image)
    assert (info["size"], info["objects"], info["format"]) == (9537 * MIB, 2385, 2)
    assert info["features"] == ["layering", "exclusive-lock"]
    assert rbd_json("image-meta", "list", image) == {
        "csi.storage.k8s.io/pv/name": volume["metadata"]["name"], "csi.storage.k8s.io/pvc/name": name,
        "csi.storage.k8s.io/pvc/namespace": "1e3"}

    assert provision(objects) == text
    assert rbd_json("info", image)["id"] == info["id"]
    objects[2]["spec"]["resources"]["requests"]["storage"] = "11G"
    assert "with 9.31 GiB and not 10.25 GiB" in provision(objects, status=1)


def image_of(volume):
    return yaml.safe_load(volume)["spec"]["rbd"]["image"]


@pytest.mark.ceph16
@pytest.mark.parametrize("features", ["layering", "layering,exclusive-lock,object-map"])
def test_a_claim_without_a_uid_gets_no_image_that_has_been_used(objects, provision, open_image, features):
    objects[1]["parameters"]["imageFeatures"] = features
    image = image_of(volume := provision(objects))
    with Server(image, "--cache", "writeback", "--rbd-cache-max-dirty-age=600") as server:
        server.connect().pwrite(b"old!" * 128, 9537 * MIB - 512)
        assert "it is open" in provision(objects, status=1)
    refusal = provision(objects, status=1)
    assert "it holds data" in refusal

    objects[2]["spec"]["volumeName"] = re.search("`volumeName: (.*)`", refusal)[1]
    assert provision(objects) == volume
    del objects[2]["spec"]["volumeName"]
    with open_image(image) as opened:
        assert opened.read(9537 * MIB - 4, 4) == b"old!"
        opened.create_snap("kept")
        opened.discard(9536 * MIB, MIB)
    assert "it has snapshots" in provision(objects, status=1)
    objects[2]["metadata"]["uid"] = str(uuid.uuid4())
    assert image_of(provision(objects)) != image


def test_an_image_is_reused_only_by_the_claim_that_it_was_made_for(objects, provision, store, name):
    flags = store if "--store" in store else []
    anonymous = image_of(provision(objects, *flags))
    assert image_of(provision(objects, *flags)) == anonymous
    uid = str(uuid.uuid4())
    # Release b501713 recorded no claim, so this image may be that of another claim with the same uid.
    nbd(*store, "create", image := f"kubernetes-dynamic-pvc-{uid}", "--size", "9537M")
    for each in anonymous, image:
        with Server(each, *store) as server:
            server.connect().pwrite(b"x" * 512, 5000 * MIB)
    assert "it holds data" in provision(objects, *flags, status=1)
    objects[2]["metadata"]["uid"] = uid
    refusal = provision(objects, *flags, status=1)
    assert "it holds data, and nothing records which claim" in refusal
    objects[2]["spec"]["volumeName"] = re.search("`volumeName: (.*)`", refusal)[1]
    assert image_of(volume := provision(objects, *flags)) == image
    del objects[2]["spec"]["volumeName"]
    assert provision(objects, *flags) == volume
    objects[2]["metadata"]["name"] = "copy"
    assert f"it belongs to the claim 1e3/{name}/{uid}" in provision(objects, *flags, status=1)
    assert image in nbd(*store, "ls")


def test_two_claims_with_one_uid_share_no_image(objects, provision, name):
    objects[2]["metadata"]["uid"] = uid = str(uuid.uuid4())
    copy = {**objects[2], "metadata": {"name": "copy", "uid": uid}}
    assert "its own metadata.uid" in provision([*objects, copy], status=1) and uid not in rbd("ls")
    assert rbd("image-meta", "get", image_of(provision(objects)), "nbd.claim").strip() == f"1e3/{name}/{uid}"


def test_a_bound_claim_gets_no_second_image(objects, provision, name):
    uid, other, before = str(uuid.uuid4()), str(uuid.uuid4()), rbd("ls")
    claim = {**objects[2], "metadata": {**objects[2]["metadata"], "uid": uid}}
    volume = {"kind": "PersistentVolume", "metadata": {"name": "mine"}, "spec": {"rbd": {"image": "older"}}}
    reserved = {**volume, "spec": {**volume["spec"], "claimRef": {"name": name, "namespace": "1e3", "uid": uid}}}

    def naming(volume_name):
        return {**claim, "spec": {**claim["spec"], "volumeName": volume_name}}

    marked = {**claim, "metadata": {**claim["metadata"], "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}}
    for more in [marked], [naming(f"pvc-{uid}")], [naming(f"pvc-{other}")], [naming("mine"), volume], [claim, reserved]:
        assert "has its volume already" in provision([*objects[:2], *more], status=1)
    assert rbd("ls") == before
    # Neither the volume of an earlier claim of that name counts, nor our own output.
    reserved["spec"]["claimRef"]["uid"] = other
    text = provision([*objects[:2], naming("new"), reserved])
    assert provision([*objects[:2], naming("new"), yaml.safe_load(text)]) == text


def test_it_says_when_its_volume_needs_the_in_tree_plugin(objects):
    def notes(*flags):
        command = [NBD, "provision", "-f", "-", *flags]
        return subprocess.run(command, input=json.dumps({"kind": "List", "items": objects}), capture_output=True,
                              text=True, check=True).stderr

    assert "Kubernetes 1.31 and later cannot use this kind of volume; for those, give --csi" in notes()
    assert "1.31" not in notes("--csi")
    secret = {"kind": "Secret", "metadata": {"name": "no"}, "stringData": {"key": "AAAA"}}
    objects.append(secret)
    assert "ceph-csi will log in as admin, not kube" in notes("--csi")
    secret["stringData"] = {"userID": "kube", "userKey": "AAAA"}
    assert "ceph-csi" not in notes("--csi")


def test_a_static_volume_for_ceph_csi(objects, provision):
    uid = str(uuid.uuid4())
    objects[1]["parameters"]["imageFeatures"] = "layering, exclusive-lock"
    objects[2]["metadata"]["uid"] = uid
    objects[2]["spec"]["volumeMode"] = "Block"
    spec = yaml.safe_load(provision(objects, "--csi"))["spec"]
    assert (spec["persistentVolumeReclaimPolicy"], spec["claimRef"]["uid"], "rbd" in spec) == ("Retain", uid, False)
    assert spec["csi"] == {
        "driver": "rbd.csi.ceph.com", "volumeHandle": f"kubernetes-dynamic-pvc-{uid}",
        "nodeStageSecretRef": {"name": "no", "namespace": "1e3"},
        "volumeAttributes": {"clusterID": run("ceph-conf", "--lookup", "fsid").strip(), "pool": "rbd",
                             "staticVolume": "true", "mounter": "rbd-nbd", "imageFeatures": "layering,exclusive-lock"}}
    assert rbd_json("info", spec["csi"]["volumeHandle"])["features"] == ["layering", "exclusive-lock"]


def test_manifests_come_as_people_write_them(objects, provision, login, name, tmp_path):
    expected = provision(objects)
    by_hand = f"""\ufeff# Our storage
---
kind: Secret
metadata: {{name: admin}}
stringData:
  key: |
    {login[1]}
---
# nothing here
---
kind: StorageClass
metadata:
  name: fast   # the only one
provisioner: kubernetes.io/rbd
mountOptions: [
  noatime
]
parameters:
  Monitors: {login[0]},
  ADMINID: user
  adminsecretname: admin
  userID: kube
  usersecretname: "no"
  fstype: xfs
  imageFormat: 2
  imageFeatures: ""
...
---
kind: PersistentVolumeClaim
metadata: {{name: {name}, namespace: "1e3"}}
spec:
  accessModes:
  - ReadWriteOnce
  resources: {{requests: {{storage: 10000000000}}}}
status: {{}}"""
    listed = {"apiVersion": "v1", "kind": "List", "items": objects, "metadata": {"resourceVersion": ""}}
    for content in by_hand, by_hand.replace("\n", "\r\n"), [listed], json.dumps(listed, indent="\t"):
        assert provision(content) == expected
    (tmp_path / "claim.json").write_text(json.dumps(objects[2]))
    assert provision(objects[:1], "claim.json", "-f", "-", input=json.dumps(objects[1])) == expected


@pytest.mark.parametrize("index, path, value, why", [
    (0, "data.key", "AQBSdFhcMZ0ZDRAAkBMBO9zL+SMc/Q2wtEjo4Q==", "a Ceph key needs encoding once more"),
    (0, "data.key", base64.b64encode(b"[client.user]\nkey = secret").decode(), "must hold one Ceph key"),
    (1, "provisioner", "rbd.csi.ceph.com", "must be kubernetes.io/rbd"),
    (1, "parameters.imageFormat", "1", "Ceph no longer creates format 1"),
    (1, "parameters.imageFeatures", "layering,fast", '"fast" is not one of'),
    (1, "parameters.imageFeatures", "object-map", "object-map needs exclusive-lock"),
    (1, "parameters.monitors", None, "is missing"),
    (1, "parameters.monitors", ["a"], "must be a string"),
    (1, "parameters.poool", "rbd", "is not one of"),
    (1, "parameters.fstype", "ext4", "is given as fsType too"),
    (1, "parameters.pool", "a/b", "cannot have '/'"),
    (1, "parameters.pool", 7, "put it in quotes"),
    (1, "parameters.adminSecretName", "other", 'no Secret "other" in the namespace "system"'),
    (1, "parameters.adminId", "client.user", "without `client.`"),
    (1, "parameters.userSecretName", None, "is missing"),
    (2, "spec.accessModes", ["ReadWriteOnce", "ReadWriteMany"], "ReadWriteOnce or ReadOnlyMany, and no other"),
    (2, "spec.selector", {"matchLabels": {"a": "b"}}, "is not supported"),
    (2, "spec.dataSource", {"name": "snapshot"}, "is not supported"),
    (2, "spec.storageClassName", "slow", 'no StorageClass "slow"'),
    (2, "spec.volumemode", "Block", "is not one of"),
    (2, "spec.resources.requests.storage", "10GB", "must be a size such as"),
    (2, "status.phase", "Bound", "has its volume already"),
])
def test_a_wrong_manifest_is_named_by_file_and_field(objects, provision, index, path, value, why):
    *parents, last = path.split(".")
    place = objects[index]
    for parent in parents:
        place = place.setdefault(parent, {})
    place[last] = value
    message = provision(objects, status=1)
    blamed = objects[index]
    assert message.startswith(f'nbd: in.yaml: {blamed["kind"]} "{blamed["metadata"]["name"]}": {path}: ')
    assert why in message and (index > 0 or value not in message)


def test_broken_files_are_refused_without_quoting_them(objects, provision):
    message = provision("kind: Secret\nstringData:\n  key: AQBsecret==\n other: [", status=1)
    assert re.match(r"nbd: in.yaml: .*line \d", message) and "secret" not in message
    for value in "*KEY", "!!int KEY", "!!binary KEY", "!KEY! x", "{KEY, KEY}":
        text = f"kind: Secret\nstringData:\n  key: {value}\n".replace("KEY", "AQBSdFhcMZ0ZDRAAsecret+SMc/Q2wtEjo4Q==")
        assert "secret" not in provision(text, status=1)
    assert "no object with `kind: PersistentVolumeClaim` in in.yaml" in provision(objects[:2], status=1)
    assert "in.yaml: kind: " in provision("just words", status=1)
    assert "at most 4 MiB" in provision("#" * (4 * MIB + 1), status=1)


def test_a_failure_removes_the_images_of_the_other_claims(objects, provision):
    before = rbd("ls")
    storage_class, claim = json.loads(json.dumps(objects[1:]))
    storage_class["metadata"]["name"] = claim["spec"]["storageClassName"] = claim["metadata"]["name"] = "lost"
    storage_class["parameters"]["pool"] = "absent"
    assert 'no pool named "absent"' in provision([*objects, storage_class, claim], status=1)
    assert rbd("ls") == before
    storage_class["parameters"]["pool"] = "rbd"
    assert len(list(yaml.safe_load_all(provision([*objects, storage_class, claim])))) == 2


@pytest.mark.parametrize("spec, why", [
    ({"volumeMode": "Block", "rbd": {"image": "a"}}, "spec.volumeMode: only a Filesystem can be mounted"),
    ({"nfs": {"server": "a"}}, "spec: has neither `rbd` nor `csi`"),
    ({"rbd": {"monitors": ["127.0.0.1:1"], "image": "a", "readonly": True}}, "spec.rbd.readonly: is not one of"),
    ({"rbd": {"monitors": ["127.0.0.1:1"], "image": "a", "secretRef": {"name": "s"}}}, "spec.rbd.secretRef.name: the"),
    ({"csi": {"driver": "cephfs.csi.ceph.com"}}, "spec.csi.driver: is not"),
    ({"csi": {"driver": "rook.rbd.csi.ceph.com", "volumeAttributes": {"encrypted": "true"}}},
     "spec.csi.volumeAttributes.encrypted: nbd does not open"),
])
def test_a_volume_that_cannot_be_mounted_says_why(provision, spec, why):
    volume = {"kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": spec}
    assert f'in.yaml: PersistentVolume "v": {why}' in provision([volume], "dir", command="mount", status=1)


def test_a_ceph_csi_volume_is_not_looked_for_in_another_cluster(provision):
    attributes = {"clusterID": "main", "pool": "rbd", "imageName": "a"}
    source = {"driver": "rbd.csi.ceph.com", "volumeAttributes": attributes}
    volume = {"kind": "PersistentVolume", "spec": {"csi": source}}
    config = {"kind": "ConfigMap", "data": {"config.json": '[{"clusterID": "other", "monitors": ["127.0.0.1:1"]}]'}}
    assert "clusterID: is not in ceph-csi's ConfigMap" in provision([volume, config], "dir", command="mount", status=1)
