//! A StorageClass: which one a claim means, and what it says.

use super::Flavor;
use super::manifest::{Field, Manifests};
use super::secret::SecretManifest;
use super::source::{monitors, user};
use crate::store::{Features, Store};
use crate::support::error::Result;

pub const PROVISIONER: &str = "kubernetes.io/rbd";
/// Kubernetes would give the image none, and without the lock it gets no cache. krbd has both since Linux 4.9.
const DEFAULT_FEATURES: &str = "layering,exclusive-lock";
const PARAMETERS: [&str; 12] = [
    "monitors",
    "pool",
    "adminId",
    "adminSecretName",
    "adminSecretNamespace",
    "userId",
    "userSecretName",
    "userSecretNamespace",
    "keyring",
    "imageFormat",
    "imageFeatures",
    "fsType",
];

/// What a StorageClass says.
pub struct StorageClass<'a> {
    pub name: &'a str,
    pub monitors: Vec<&'a str>,
    pub user: &'a str,
    pub secret: Option<&'a str>,
    pub secret_namespace: Option<&'a str>,
    pub keyring: Option<&'a str>,
    pub features: Features,
    pub fs_type: Option<&'a str>,
    pub reclaim_policy: &'a str,
    pub mount_options: Vec<&'a str>,
}

pub fn class_of<'a>(manifests: &'a Manifests, claim: &Field) -> Result<Field<'a>> {
    let old = claim.get("metadata.annotations").key("volume.beta.kubernetes.io/storage-class");
    let field = if old.is_set() { old } else { claim.get("spec.storageClassName") };
    if field.is_set() {
        let Some(name) = field.text()? else { return field.fail("is empty, which asks for no provisioning") };
        let class = manifests.find("StorageClass", name, None)?;
        return class.map_or_else(|| field.fail(format!("the files have no StorageClass {name:?}")), Ok);
    }
    let mut classes = manifests.all("StorageClass");
    if classes.len() > 1 {
        let mark = |class: &Field| {
            class.get("metadata.annotations").key("storageclass.kubernetes.io/is-default-class").is_true()
        };
        classes.retain(|class| mark(class).is_ok_and(|is_default| is_default));
    }
    match &classes[..] {
        [class] => Ok(class.clone()),
        _ => field.fail("is missing, and the files have no single or default StorageClass"),
    }
}

pub fn one_of<'a>(field: &Field<'a>, choices: &[&'a str]) -> Result<&'a str> {
    match field.text()? {
        Some(text) if !choices.contains(&text) => field.fail(format!("must be {}", choices.join(" or "))),
        text => Ok(text.unwrap_or(choices[0])),
    }
}

impl<'a> StorageClass<'a> {
    /// Also gives the way to the cluster as its administrator, and the field with the pool.
    pub fn new(
        manifests: &'a Manifests,
        class: &Field<'a>,
        base: &Store,
        flavor: &Flavor,
    ) -> Result<(Self, Store, Field<'a>)> {
        one_of(&class.get("provisioner"), &[PROVISIONER]).and(class.get("provisioner").required())?;
        class.get("parameters").allow_only(&PARAMETERS, str::eq_ignore_ascii_case)?;
        let parameter = |name| class.get("parameters").key_in_any_case(name);
        let format = parameter("imageFormat")?;
        match format.number()?.as_deref() {
            None | Some("2") => {}
            Some("1") => {
                return format.fail("Ceph no longer creates format 1, which has no clones or locks; use \"2\"");
            }
            Some(_) => return format.fail("must be \"2\""),
        }
        let features = parameter("imageFeatures")?;
        let asked = features.text()?.unwrap_or(DEFAULT_FEATURES).parse::<Features>();
        let features =
            asked.and_then(|asked| asked.for_new_image(false, false)).or_else(|error| features.fail(error))?;

        let listed = parameter("monitors")?;
        let monitors = monitors(&listed, listed.required()?.split(',').collect())?;
        let admin = user(&parameter("adminId")?)?.unwrap_or("admin");
        let store = base.completed(&monitors, || {
            let namespace = parameter("adminSecretNamespace")?.text()?.unwrap_or("default");
            let key = SecretManifest::named_by(manifests, &parameter("adminSecretName")?, Some(namespace))?.key()?;
            Ok((admin.into(), ("key", key)))
        })?;
        let (secret, keyring) = (parameter("userSecretName")?, parameter("keyring")?.text()?);
        let needs_secret = keyring.is_none() || matches!(flavor, Flavor::Csi { .. });
        let class = Self {
            name: class.get("metadata.name").required()?,
            monitors,
            user: user(&parameter("userId")?)?.unwrap_or(admin),
            secret: if needs_secret { Some(secret.required()?) } else { secret.text()? },
            secret_namespace: parameter("userSecretNamespace")?.text()?,
            keyring,
            features,
            fs_type: parameter("fsType")?.text()?,
            reclaim_policy: one_of(&class.get("reclaimPolicy"), &["Delete", "Retain"])?,
            mount_options: class.get("mountOptions").texts()?,
        };
        Ok((class, store, parameter("pool")?))
    }
}
