//! What to mount, as a SPEC or a PersistentVolume gives it.

use serde_json::Value;

use super::CSI_DRIVER;
use super::manifest::{Field, Manifests};
use super::secret::SecretManifest;
use crate::store::Store;
use crate::support::error::{Result, bail};
use crate::support::spec::Spec;

/// An image, and how its file system is to be used. It may hold a key, so it has no `Debug`.
pub struct Volume {
    /// Where the image is.
    pub store: Store,
    /// With its pool filled in.
    pub spec: Spec,
    /// ReadOnlyMany: read-only, whoever else has it open.
    pub(super) shared: bool,
    /// The cluster that it must be in, if only the node's configuration has led there.
    pub(super) fsid: Option<String>,
    /// Whether that was asked for in so many words.
    pub read_only: bool,
    /// The file system that it must have.
    pub fs_type: Option<String>,
    /// For mount(8).
    pub options: Vec<String>,
}

impl Volume {
    /// An image by name. If it is `shared` it is read-only, and other clients are not waited for.
    pub fn new(store: Store, spec: Spec, shared: bool) -> Self {
        Self {
            shared: shared || spec.is_snapshot(),
            store,
            spec,
            fsid: None,
            read_only: false,
            fs_type: None,
            options: Vec::new(),
        }
    }

    /// Whether anything says that it must not be written.
    pub fn is_read_only(&self) -> bool {
        self.shared
            || self.read_only
            || self.options.iter().flat_map(|list| list.split(',')).any(|option| option == "ro")
    }

    /// The PersistentVolume of this name, or the only one. What `base` says of the cluster and the user beats it.
    pub fn described_by(manifests: &Manifests, name: Option<&str>, base: Store) -> Result<Self> {
        let volume = match (name, &manifests.all("PersistentVolume")[..]) {
            (_, []) => return Err(manifests.lacking("PersistentVolume")),
            (Some(name), _) => match manifests.find("PersistentVolume", name, None)? {
                Some(volume) => volume,
                None => bail!(NotFound, "the files have no PersistentVolume {name:?}"),
            },
            (None, [volume]) => volume.clone(),
            (None, several) => {
                bail!(Invalid, "the files have {} PersistentVolumes; pick one with --volume NAME", several.len())
            }
        };
        let spec = volume.get("spec");
        if spec.get("volumeMode").text()?.is_some_and(|mode| mode != "Filesystem") {
            return spec
                .get("volumeMode")
                .fail("only a Filesystem can be mounted; `nbd map` gives a Block volume's device");
        }
        let claims_namespace = spec.get("claimRef.namespace").text()?;
        let secret = |reference: &Field| {
            SecretManifest::named_by(
                manifests,
                &reference.get("name"),
                reference.get("namespace").text()?.or(claims_namespace),
            )
        };
        let source = if spec.get("csi").is_set() { spec.get("csi") } else { spec.get("rbd") };
        let (store, image) = match () {
            () if spec.get("csi").is_set() => csi(manifests, &source, &base, secret)?,
            () if source.is_set() => in_tree(&source, &base, secret)?,
            () => return spec.fail("has neither `rbd` nor `csi`, so this is no Ceph RBD volume"),
        };
        let modes = spec.get("accessModes").texts()?;
        // By convention a clusterID is the fsid.
        let id = source
            .get("volumeAttributes.clusterID")
            .text()?
            .and_then(|id| uuid::Uuid::try_parse(id).ok().filter(|_| id.len() == 36));
        let is_guessed = matches!(&store, Store::Ceph(options) if !options.sets(&["mon_host"]));
        Ok(Self {
            fsid: id.filter(|_| is_guessed).map(|id| id.to_string()),
            read_only: source.get("readOnly").is_true()?,
            fs_type: source.get("fsType").text()?.map(Into::into),
            options: spec.get("mountOptions").texts()?.into_iter().map(Into::into).collect(),
            ..Self::new(store, image, modes == ["ReadOnlyMany"])
        })
    }
}

fn in_tree<'a>(
    rbd: &Field,
    base: &Store,
    secret: impl Fn(&Field) -> Result<SecretManifest<'a>>,
) -> Result<(Store, Spec)> {
    rbd.allow_only(&["monitors", "pool", "image", "user", "keyring", "secretRef", "fsType", "readOnly"], str::eq)?;
    let store = base.completed(&monitors(&rbd.get("monitors"), rbd.get("monitors").texts()?)?, || {
        let proof = match rbd.get("secretRef") {
            reference if reference.is_set() => ("key", secret(&reference)?.key()?),
            _ => ("keyring", rbd.get("keyring").text()?.unwrap_or("/etc/ceph/keyring").into()),
        };
        Ok((user(&rbd.get("user"))?.unwrap_or("admin").into(), proof))
    })?;
    Ok((store, image_spec(&rbd.get("pool"), "", rbd.get("image").required()?, &rbd.get("image"))?))
}

fn csi<'a>(
    manifests: &Manifests,
    csi: &Field,
    base: &Store,
    secret: impl Fn(&Field) -> Result<SecretManifest<'a>>,
) -> Result<(Store, Spec)> {
    if !csi.get("driver").required()?.ends_with(CSI_DRIVER) {
        return csi.get("driver").fail(format!("is not ceph-csi's {CSI_DRIVER}"));
    }
    let attributes = csi.get("volumeAttributes");
    // A blank one would be given a file system in the clear.
    if attributes.get("encrypted").is_true()? {
        return attributes
            .get("encrypted")
            .fail("nbd does not open ceph-csi's encryption; use `nbd map` and cryptsetup");
    }
    let cluster = csi_cluster(manifests, &attributes.get("clusterID"))?;
    let listed = cluster["monitors"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let monitors: Vec<&str> = listed.chain(attributes.get("monitors").text()?).collect();
    let store = base.completed(&monitors, || {
        let secret = secret(&csi.get("nodeStageSecretRef"))?;
        Ok((secret.user()?.unwrap_or("admin".into()), ("key", secret.key()?)))
    })?;
    let image =
        if attributes.get("staticVolume").is_true()? { csi.get("volumeHandle") } else { attributes.get("imageName") };
    let configured = cluster["rbd"]["radosNamespace"].as_str().or(cluster["radosNamespace"].as_str());
    let namespace = attributes.get("radosNamespace").text()?.or(configured).unwrap_or_default();
    attributes.get("pool").required()?;
    Ok((store, image_spec(&attributes.get("pool"), namespace, image.required()?, &image)?))
}

/// The cluster's entry in ceph-csi's ConfigMap, or null if the files have no such map.
fn csi_cluster(manifests: &Manifests, field: &Field) -> Result<Value> {
    let (id, mut has_map) = (field.text()?, false);
    for map in manifests.all("ConfigMap") {
        // The second is Rook's name for it.
        for field in ["config.json", "csi-cluster-config-json"].map(|key| map.get("data").key(key)) {
            let Some(text) = field.text()? else { continue };
            has_map = true;
            let clusters: Value = serde_json::from_str(text).or_else(|error| field.fail(error))?;
            let mut clusters = clusters.as_array().into_iter().flatten();
            if let Some(cluster) = clusters.find(|cluster| id.is_some_and(|id| cluster["clusterID"] == id)) {
                return Ok(cluster.clone());
            }
        }
    }
    if has_map { field.fail("is not in ceph-csi's ConfigMap") } else { Ok(Value::Null) }
}

/// The Ceph user that a field names.
pub(super) fn user<'a>(field: &Field<'a>) -> Result<Option<&'a str>> {
    match field.text()? {
        Some(name) if name.starts_with("client.") => field.fail("takes the user without `client.`"),
        name => Ok(name),
    }
}

/// The addresses that `field` lists, of which there must be one.
pub(super) fn monitors<'a>(field: &Field, mut addresses: Vec<&'a str>) -> Result<Vec<&'a str>> {
    addresses = addresses.into_iter().map(str::trim).filter(|address| !address.is_empty()).collect();
    if addresses.is_empty() { field.fail("is missing") } else { Ok(addresses) }
}

/// The image `name` in the pool that a field gives. `blamed` is the field that the name came from.
pub(super) fn image_spec(pool: &Field, namespace: &str, name: &str, blamed: &Field) -> Result<Spec> {
    let pool_name = pool.text()?.unwrap_or("rbd");
    for (text, field) in [(pool_name, pool), (namespace, blamed), (name, blamed)] {
        if text.contains(|letter: char| letter.is_control() || letter == '/' || letter == '@') {
            return field.fail(format!("{text:?} cannot have '/', '@' or a control character"));
        }
    }
    format!("{pool_name}/{namespace}/{name}").parse()
}
