//! Writes the PersistentVolume for a claim.

use serde::Serialize;
use serde_json::{Value, json};

use super::claim::ClaimPlan;
use super::class::PROVISIONER;
use crate::store::FoundImage;
use crate::support::error::{Error, Kind, Result};
use crate::support::spec::Spec;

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

impl ClaimPlan<'_> {
    /// The volume as YAML.
    pub async fn describe(&self, flavor: &Flavor) -> Result<String> {
        /// Its fields are in the order that people expect.
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct PersistentVolume {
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
                // It requires the attribute of a static volume, and only checks the kernel by it.
                let attributes = json!({
                    "clusterID": cluster_id, "pool": pool, "staticVolume": "true", "mounter": "rbd-nbd",
                    "imageFeatures": class.features.names().join(","),
                });
                spec["csi"] = json!({
                    "driver": driver, "volumeHandle": image, "fsType": fs_type,
                    "nodeStageSecretRef": secret, "volumeAttributes": attributes,
                });
            }
        }
        drop_nulls(&mut spec);
        let volume = PersistentVolume { api_version: "v1", kind: "PersistentVolume", metadata, spec };
        serde_saphyr::to_string(&volume).map_err(|error| Error::new(Kind::Invalid, error))
    }
}

fn drop_nulls(value: &mut Value) {
    if let Some(entries) = value.as_object_mut() {
        entries.retain(|_, value| !value.is_null());
        entries.values_mut().for_each(drop_nulls);
    }
}
