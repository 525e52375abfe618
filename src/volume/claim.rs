//! Reads and checks a PersistentVolumeClaim, and derives the name of its image.

use uuid::Uuid;

use super::class::{PROVISIONER, StorageClass, class_of, one_of};
use super::manifest::{Field, Manifests};
use super::source::image_spec;
use super::{Flavor, quantity};
use crate::store::Store;
use crate::support::error::Result;
use crate::support::spec::Spec;

const CLAIM_FIELDS: [&str; 9] = [
    "accessModes",
    "resources",
    "storageClassName",
    "volumeMode",
    "volumeName",
    "selector",
    "dataSource",
    "dataSourceRef",
    "volumeAttributesClassName",
];
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const ACCESS_MODES: [&str; 2] = ["ReadWriteOnce", "ReadOnlyMany"];

/// One claim, checked.
pub struct ClaimPlan<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
    pub uid: Option<&'a str>,
    /// In the image's name.
    pub id: Uuid,
    /// Whether the claim asks for this image's volume by name.
    pub names_volume: bool,
    pub volume_name: String,
    pub access_modes: Vec<&'a str>,
    pub volume_mode: &'a str,
    pub mebibytes: u64,
    pub class: StorageClass<'a>,
    /// As the administrator.
    pub store: Store,
    pub spec: Spec,
}

impl<'a> ClaimPlan<'a> {
    pub fn new(manifests: &'a Manifests, claim: &Field<'a>, base: &Store, flavor: &Flavor) -> Result<Self> {
        let (name, uid) = (claim.get("metadata.name").required()?, claim.get("metadata.uid").text()?);
        let namespace = claim.get("metadata.namespace").text()?.unwrap_or("default");
        manifests.find("PersistentVolumeClaim", name, Some(namespace))?;
        let spec = claim.get("spec");
        spec.allow_only(&CLAIM_FIELDS, str::eq)?;
        if let Some(field) =
            ["selector", "dataSource", "dataSourceRef"].map(|key| spec.get(key)).iter().find(|field| field.is_set())
        {
            return field.fail("is not supported");
        }
        let access_modes = spec.get("accessModes").texts()?;
        if access_modes.is_empty() || !access_modes.iter().all(|mode| ACCESS_MODES.contains(mode)) {
            return spec.get("accessModes").fail("must have ReadWriteOnce or ReadOnlyMany, and no other");
        }
        let size = spec.get("resources.requests.storage");
        let Some(mebibytes) = size.number()?.as_deref().and_then(quantity::mebibytes) else {
            return size.fail("must be a size such as 500Mi, 10G or 1.5Ti, above zero and below 8Ei");
        };
        let (class, store, pool) = StorageClass::new(manifests, &class_of(manifests, claim)?, base, flavor)?;

        // The same claim always leads to the same image, so that a second run finds the first one's work.
        let by_name = || {
            Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{PROVISIONER}/{}/{namespace}/{name}", class.name).as_bytes())
        };
        let id = uid.map_or_else(
            || Ok(by_name()),
            |uid| uid.parse().or_else(|_| claim.get("metadata.uid").fail("is no UUID")),
        )?;
        let (asked, usual) = (spec.get("volumeName").text()?, format!("pvc-{id}"));
        let (names_volume, volume_name) = (asked == Some(&usual), asked.map_or(usual, Into::into));
        let image = format!("kubernetes-dynamic-pvc-{id}");
        if let Some(sign) = sign_of_binding(manifests, claim, (name, namespace, uid), asked, &image)? {
            return sign.fail(format!("the claim {namespace}/{name} has its volume already"));
        }
        // Kubernetes gives such a name to a volume that it provisions, and a copy of the claim keeps it.
        let has_provisioned_name = asked.and_then(|name| name.strip_prefix("pvc-")?.parse::<Uuid>().ok()).is_some();
        if has_provisioned_name && !names_volume {
            let problem = "the claim has its volume already; for a new and empty one, leave out this field";
            return spec.get("volumeName").fail(problem);
        }
        let volume_mode = one_of(&spec.get("volumeMode"), &["Filesystem", "Block"])?;
        let spec = image_spec(&pool, "", &image, &pool)?;
        Ok(Self {
            name,
            namespace,
            uid,
            id,
            names_volume,
            volume_name,
            access_modes,
            volume_mode,
            mebibytes,
            class,
            store,
            spec,
        })
    }
}

/// The field which shows that Kubernetes has bound a claim, or that a volume with another image is meant for it.
fn sign_of_binding<'a>(
    manifests: &'a Manifests,
    claim: &Field<'a>,
    (name, namespace, uid): (&str, &str, Option<&str>),
    volume_name: Option<&str>,
    image: &str,
) -> Result<Option<Field<'a>>> {
    let (phase, mark) = (claim.get("status.phase"), claim.get("metadata.annotations").key(BIND_COMPLETED));
    if phase.text()?.is_some_and(|phase| phase != "Pending") {
        return Ok(Some(phase));
    }
    if mark.is_set() {
        return Ok(Some(mark));
    }
    for volume in manifests.all("PersistentVolume") {
        let text = |path| volume.get(path).text();
        let is_reserved = text("spec.claimRef.name")? == Some(name)
            && text("spec.claimRef.namespace")? == Some(namespace)
            && text("spec.claimRef.uid")?.zip(uid).is_none_or(|(theirs, ours)| theirs == ours);
        let is_named = volume_name.is_some() && text("metadata.name")? == volume_name;
        if (is_reserved || is_named) && text("spec.rbd.image")?.or(text("spec.csi.volumeHandle")?) != Some(image) {
            return Ok(Some(volume.get(if is_reserved { "spec.claimRef" } else { "metadata.name" })));
        }
    }
    Ok(None)
}
