//! *Provision*: from a claim and its StorageClass to an image and a PersistentVolume.

use super::Flavor;
use super::claim::ClaimPlan;
use super::manifest::Manifests;
use super::secret::SecretManifest;
use crate::disk::VolumeNames;
use crate::store::{self, CreateOptions, FoundImage, Inspection, Store};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::MIB;
use crate::support::spec::human_size;

/// The image's metadata that says which claim it is for, as `NAMESPACE/NAME/UID`.
const OWNER: &str = "nbd.claim";

/// Creates the image of each claim, unless that has been done, and gives their PersistentVolumes as YAML.
/// If one fails, the images that this call has created are removed.
pub async fn provision(manifests: &Manifests, base: &Store, flavor: &Flavor, note: &dyn Fn(&str)) -> Result<String> {
    let claims = manifests.all("PersistentVolumeClaim");
    let plans =
        claims.iter().map(|claim| ClaimPlan::new(manifests, claim, base, flavor)).collect::<Result<Vec<_>>>()?;
    if plans.is_empty() {
        return Err(manifests.lacking("PersistentVolumeClaim"));
    }
    if let Flavor::Csi { .. } = flavor {
        plans.iter().try_for_each(|plan| plan.check_csi_user(manifests, note))?;
    }
    let (mut created, mut documents) = (Vec::new(), Vec::new());
    let mut provision_one = async |plan| {
        let is_new = ClaimPlan::create(plan).await?;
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
        if let Err(error) = provision_one(plan).await {
            for ClaimPlan { store, spec, .. } in created {
                store::remove_own(store, spec).await.unwrap_or_else(|error| note(&error.to_string()));
            }
            return Err(error);
        }
    }
    if let Flavor::InTree = flavor {
        note("Kubernetes 1.31 and later cannot use this kind of volume; for those, give --csi");
    }
    Ok(documents.join("---\n"))
}

impl ClaimPlan<'_> {
    /// ceph-csi takes the user from the Secret, and not from the class. It reads one of the in-tree plugin as admin's.
    fn check_csi_user(&self, manifests: &Manifests, note: &dyn Fn(&str)) -> Result<()> {
        let (name, wanted) = (self.class.secret.unwrap_or_default(), self.class.user);
        let secret = manifests.find("Secret", name, Some(self.class.secret_namespace.unwrap_or(self.namespace)))?;
        let Some(secret) = secret.map(SecretManifest) else { return Ok(()) };
        let user = secret.user()?.unwrap_or("admin".into());
        if user != wanted {
            note(&format!("ceph-csi will log in as {user}, not {wanted}; give the Secret {name} userID and userKey"));
        }
        Ok(())
    }

    /// False if the image was there already.
    async fn create(&self) -> Result<bool> {
        let Self { store, spec, namespace, name, volume_name, .. } = self;
        // Kubernetes gives its own volume for the claim the same name, and the image a random one.
        if self.names_volume {
            return match FoundImage::of(store, spec).await.unless(Kind::NotFound)? {
                Some(_) => Ok(false),
                None => bail!(
                    Exists,
                    "the claim {namespace}/{name} has its volume already, {volume_name}, whose image is not {spec}; for \
                     a new and empty one, leave out its volumeName"
                ),
            };
        }
        let (size, features) = (self.mebibytes * MIB, store.directory().is_none().then_some(self.class.features));
        let created = store::create(store, spec, CreateOptions { size, features, ..CreateOptions::default() }).await;
        Ok(created.unless(Kind::Exists)?.is_some())
    }

    /// Makes sure that the image gives the claim nobody else's data, and records whose it is, also for metrics.
    async fn adopt(&self, is_new: bool) -> Result<()> {
        let Self { namespace, name, id, spec, .. } = self;
        // Without a uid, nothing tells this claim from a later one of the same name.
        let ours = self.uid.map(|_| format!("{namespace}/{name}/{id}"));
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
        if let (None, Some(ours)) = (owner, ours) {
            image.add_metadata(OWNER, &ours).await?;
        }
        if self.store.directory().is_none() {
            for (key, value) in VolumeNames::KEYS.into_iter().zip([&*self.volume_name, name, namespace]) {
                image.add_metadata(key, value).await?;
            }
        }
        Ok(())
    }
}
