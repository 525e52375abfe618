//! *Provision*: from a claim and its StorageClass to an image and a PersistentVolume.

use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::class::{Class, PROVISIONER, class_of, one_of};
use super::manifest::{Field, Manifests};
use super::quantity;
use super::source::image_spec;
use crate::store::Store;
use crate::store::{self, CreateOptions, FoundImage, Inspection};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::limits::MIB;
use crate::support::spec::{Spec, human_size};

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
const ACCESS_MODES: [&str; 2] = ["ReadWriteOnce", "ReadOnlyMany"];
/// The image's metadata that says which claim it is for, as `NAMESPACE/NAME/UID`.
const OWNER: &str = "nbd.claim";

/// Which kind of PersistentVolume to describe.
pub enum Flavor {
    /// For the kubelet's own plugin.
    InTree,
    /// A static one for ceph-csi.
    Csi {
        /// The driver's name.
        driver: String,
        /// The cluster's id in its configuration, or else the fsid.
        cluster_id: Option<String>,
    },
}

/// Creates the image of each claim, unless that has been done, and gives their PersistentVolumes as YAML.
/// If one fails, the images that this call has created are removed.
pub async fn provision(manifests: &Manifests, base: &Store, flavor: &Flavor, note: &dyn Fn(&str)) -> Result<String> {
    let claims = manifests.all("PersistentVolumeClaim");
    let plans = claims.iter().map(|claim| Plan::new(manifests, claim, base, flavor)).collect::<Result<Vec<_>>>()?;
    if plans.is_empty() {
        return Err(manifests.lacking("PersistentVolumeClaim"));
    }
    let (mut created, mut documents) = (Vec::new(), Vec::new());
    let mut fulfil = async |plan| {
        let is_new = Plan::create(plan).await?;
        created.extend(is_new.then_some(plan));
        let claim = format!("{}/{}", plan.namespace, plan.name);
        plan.adopt(is_new).await.context(|| format!("cannot give {} to the claim {claim}", plan.spec))?;
        if !is_new {
            note(&format!("{} exists already, and is used for the claim {claim}", plan.spec));
        }
        documents.push(plan.describe(flavor).await?);
        Result::<()>::Ok(())
    };
    for plan in &plans {
        if let Err(error) = fulfil(plan).await {
            for Plan { store, spec, .. } in created {
                store::remove_own(store, spec).await.unwrap_or_else(|error| note(&error.to_string()));
            }
            return Err(error);
        }
    }
    Ok(documents.join("---\n"))
}

/// One claim, checked.
struct Plan<'a> {
    name: &'a str,
    namespace: &'a str,
    uid: Option<&'a str>,
    /// In the image's name.
    id: Uuid,
    /// Whether the claim asks for this image's volume by name.
    names_volume: bool,
    volume_name: String,
    access_modes: Vec<&'a str>,
    volume_mode: &'a str,
    mebibytes: u64,
    class: Class<'a>,
    /// As the administrator.
    store: Store,
    spec: Spec,
}

impl<'a> Plan<'a> {
    fn new(manifests: &'a Manifests, claim: &Field<'a>, base: &Store, flavor: &Flavor) -> Result<Self> {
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
        let (class, store, pool) = Class::new(manifests, &class_of(manifests, claim)?, base, flavor)?;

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
        if claim.get("status.phase").text()?.is_some_and(|phase| phase != "Pending") {
            return claim.get("status.phase").fail(format!("the claim has its volume already, {volume_name}"));
        }
        let volume_mode = one_of(&spec.get("volumeMode"), &["Filesystem", "Block"])?;
        let spec = image_spec(&pool, "", &format!("kubernetes-dynamic-pvc-{id}"), &pool)?;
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

    /// False if the image was there already.
    async fn create(&self) -> Result<bool> {
        let Self { store, spec, .. } = self;
        let (size, features) = (self.mebibytes * MIB, store.directory().is_none().then_some(self.class.features));
        let created = store::create(store, spec, CreateOptions { size, features, ..CreateOptions::default() }).await;
        Ok(created.unless(Kind::Exists)?.is_some())
    }

    /// Makes sure that the image gives the claim nobody else's data, and records whose it is.
    async fn adopt(&self, is_new: bool) -> Result<()> {
        let Self { namespace, name, id, spec, .. } = self;
        // Without a uid, nothing tells this claim from a later one of the same name.
        let ours = self.uid.map(|_| format!("{namespace}/{name}/{id}"));
        if is_new && ours.is_none() {
            return Ok(());
        }
        let image = Inspection::of(&self.store, spec).await?;
        let owner = image.metadata(OWNER).await?;
        if let Some(owner) = owner.as_ref().filter(|owner| Some(*owner) != ours.as_ref()) {
            bail!(Exists, "it belongs to the claim {owner}; give each claim its own metadata.uid");
        }
        // An image's name proves nothing: a claim that was copied has the same uid.
        if !is_new
            && owner.is_none()
            && !self.names_volume
            && let Some(sign) = image.sign_of_use().await?
        {
            let (doubt, uid) = match ours {
                Some(_) => ("nothing records which claim it was made for", "give the claim another uid"),
                None => ("the claim has no metadata.uid to tell it from an earlier one of that name", "give it a uid"),
            };
            bail!(
                Exists,
                "it {sign}, and {doubt}; {uid} for a new image, or `volumeName: pvc-{id}` for this one and its data"
            );
        }
        let (found, size) = (image.size().await?, self.mebibytes * MIB);
        if found != size {
            bail!(
                Exists,
                "it exists with {} and not {}; `rbd resize` changes that",
                human_size(found),
                human_size(size)
            );
        }
        match (owner, ours) {
            (None, Some(ours)) => image.add_metadata(OWNER, &ours).await,
            _ => Ok(()),
        }
    }

    async fn describe(&self, flavor: &Flavor) -> Result<String> {
        /// Its fields are in the order that people expect.
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Volume {
            api_version: &'static str,
            kind: &'static str,
            metadata: Value,
            spec: Value,
        }
        let Self { class, spec: Spec { pool, image, .. }, .. } = self;
        let fs_type = class.fs_type.filter(|_| self.volume_mode == "Filesystem");
        let secret = class
            .secret
            .map(|name| json!({"name": name, "namespace": class.secret_namespace.unwrap_or(self.namespace)}));
        let mut spec = json!({
            "capacity": {"storage": format!("{}Mi", self.mebibytes)},
            "accessModes": self.access_modes,
            "volumeMode": self.volume_mode,
            "storageClassName": class.name,
            "persistentVolumeReclaimPolicy": class.reclaim_policy,
            "mountOptions": Some(&class.mount_options).filter(|options| !options.is_empty()),
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": self.namespace, "name": self.name, "uid": self.uid},
        });
        let mut metadata = json!({"name": self.volume_name});
        match flavor {
            Flavor::InTree => {
                metadata["annotations"] = json!({"pv.kubernetes.io/provisioned-by": PROVISIONER});
                spec["rbd"] = json!({
                    "monitors": class.monitors, "pool": pool, "image": image, "user": class.user,
                    "secretRef": secret, "keyring": class.keyring, "fsType": fs_type,
                });
            }
            Flavor::Csi { driver, cluster_id } => {
                let cluster_id = match cluster_id {
                    Some(id) => id.clone(),
                    None => FoundImage::of(&self.store, &self.spec).await?.identity.cluster,
                };
                // ceph-csi does not delete the image of a static volume.
                spec["persistentVolumeReclaimPolicy"] = "Retain".into();
                // It requires the attribute of a static volume, some releases with a value, and only checks the kernel by it.
                let features = class.features.names().join(",");
                let attributes = json!({
                    "clusterID": cluster_id, "pool": pool, "staticVolume": "true", "mounter": "rbd-nbd",
                    "imageFeatures": if features.is_empty() { "layering" } else { &features },
                });
                spec["csi"] = json!({
                    "driver": driver, "volumeHandle": image, "fsType": fs_type,
                    "nodeStageSecretRef": secret, "volumeAttributes": attributes,
                });
            }
        }
        drop_nulls(&mut spec);
        let volume = Volume { api_version: "v1", kind: "PersistentVolume", metadata, spec };
        serde_saphyr::to_string(&volume).map_err(|error| Error::new(Kind::Invalid, error))
    }
}

fn drop_nulls(value: &mut Value) {
    if let Some(entries) = value.as_object_mut() {
        entries.retain(|_, value| !value.is_null());
        entries.values_mut().for_each(drop_nulls);
    }
}
