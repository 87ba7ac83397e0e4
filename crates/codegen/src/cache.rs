//! Compiled kernels, remembered in memory and on disk.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, process};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use unipool_ir::Result;

/// The folder for what unipool can rebuild: `UNIPOOL_CACHE_DIR`, or `unipool` in the user's cache.
///
/// It may not exist yet. Setting the variable to nothing turns the folder off.
pub fn cache_dir() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("UNIPOOL_CACHE_DIR") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let below_home = if cfg!(target_vendor = "apple") { "Library/Caches" } else { ".cache" };
    let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(below_home)))?;
    Some(caches.join("unipool"))
}

/// Values that are slow to build. Each is built once, and different ones may be built at once.
pub struct KernelCache<K, V> {
    entries: Mutex<FxHashMap<K, Arc<Mutex<Option<V>>>>>,
    capacity: usize,
}

impl<K, V> Default for KernelCache<K, V> {
    fn default() -> Self {
        Self::bounded(usize::MAX)
    }
}

impl<K, V> KernelCache<K, V> {
    /// A cache that starts afresh when it has `capacity` entries, for keys that hold sizes.
    pub fn bounded(capacity: usize) -> Self {
        Self { entries: Mutex::default(), capacity }
    }
}

impl<K: Hash + Eq + Clone, V: Clone> KernelCache<K, V> {
    /// The keys that have been asked for.
    pub fn keys(&self) -> Vec<K> {
        self.entries.lock().keys().cloned().collect()
    }

    /// The value of `key`, from `build` if there is none yet. A failure is not remembered.
    pub fn get(&self, key: &K, build: impl FnOnce() -> Result<V>) -> Result<V> {
        let entry = {
            let mut entries = self.entries.lock();
            entries.get(key).cloned().unwrap_or_else(|| {
                if entries.len() >= self.capacity {
                    entries.clear();
                }
                entries.entry(key.clone()).or_default().clone()
            })
        };
        let mut value = entry.lock();
        match &*value {
            Some(value) => Ok(value.clone()),
            None => Ok(value.insert(build()?).clone()),
        }
    }
}

/// Compiled code in files that many processes share. Trouble with them only costs a compilation.
pub struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// A cache in `folder`, which is made when first needed, or none at all.
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder }
    }

    /// The bytes kept for `key`, which must name all that they depend on, or else those from `build`.
    pub fn get(&self, key: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let Some(folder) = &self.folder else { return build() };
        let path = folder.join(format!("{:016x}", digest(key)));
        // The seal covers the key too, so two keys that share a file name cannot be confused.
        let seal = |code: &[u8]| digest((code, key)).to_le_bytes();
        if let Ok(entry) = fs::read(&path)
            && let Some((code, found)) = entry.split_last_chunk()
            && seal(code) == *found
        {
            return Ok(code.to_vec());
        }
        let code = build()?;
        let draft =
            path.with_extension(format!("{}-{}", process::id(), WRITES.fetch_add(1, Ordering::Relaxed)));
        let written = fs::create_dir_all(folder)
            .and_then(|()| fs::write(&draft, [&code[..], &seal(&code)].concat()))
            .and_then(|()| fs::rename(&draft, &path));
        if written.is_err() {
            fs::remove_file(&draft).ok();
        }
        Ok(code)
    }
}

/// The same in every process of one build; another build at worst misses.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_entries_are_rebuilt_and_unwritable_folders_ignored() {
        let folder = env::temp_dir().join(format!("unipool-cache-{}", process::id()));
        let fetch = |cache: &DiskCache, built: &[u8]| cache.get("key", || Ok(built.to_vec())).unwrap();
        let cache = DiskCache::new(Some(folder.clone()));
        assert_eq!(fetch(&cache, b"first"), b"first");
        assert_eq!(fetch(&cache, b"unused"), b"first");

        let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&entry).unwrap();
        for damaged in [&whole[..0], &whole[..whole.len() - 1], &[b"F", &whole[1..]].concat()] {
            fs::write(&entry, damaged).unwrap();
            assert_eq!(fetch(&cache, b"again"), b"again");
            assert_eq!(fetch(&cache, b"unused"), b"again");
        }
        assert_eq!(fetch(&DiskCache::new(Some(entry.join("below a file"))), b"built"), b"built");
        fs::remove_dir_all(folder).unwrap();
    }
}
