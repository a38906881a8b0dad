//! Where to look for NCCL.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const FILE: &str = "libnccl.so.2";

/// The path in a variable's value. Surrounding spaces don't count, and empty means unset.
pub(crate) fn path_in(value: Option<OsString>) -> Option<PathBuf> {
    Some(PathBuf::from(OsStr::from_bytes(value?.as_bytes().trim_ascii())))
        .filter(|path| path != Path::new(""))
}

/// The files to try, in order. `variable` reads the environment.
pub(crate) fn candidates(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let path_in = |name| path_in(variable(name));
    if let Some(chosen) = path_in("LEANCOMM_NCCL_LIB") {
        return vec![if chosen.is_dir() { chosen.join(FILE) } else { chosen }];
    }

    let toolkits = [path_in("CUDA_HOME"), path_in("CUDA_PATH"), Some("/usr/local/cuda".into())];
    let mut folders: Vec<_> =
        toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64")).collect();
    folders.extend(path_in("CONDA_PREFIX").map(|prefix| prefix.join("lib")));

    // The prefixes of Pythons: the active one, any on the PATH, the user's and the system's.
    let on_path = variable("PATH").unwrap_or_default();
    let prefixes = [path_in("VIRTUAL_ENV"), path_in("CONDA_PREFIX")]
        .into_iter()
        .chain(std::env::split_paths(&on_path).map(|bin| bin.parent().map(Path::to_owned)))
        .chain([path_in("HOME").map(|home| home.join(".local")), Some("/usr/local".into())]);
    folders.extend(
        prefixes
            .flatten()
            .filter(|prefix| prefix.is_absolute())
            .flat_map(|prefix| pip_folders(&prefix)),
    );

    // The bare name comes first, which leaves the search to the loader.
    let mut files = vec![PathBuf::from(FILE)];
    for file in folders.into_iter().map(|folder| folder.join(FILE)) {
        if file.exists() && !files.contains(&file) {
            files.push(file);
        }
    }
    files
}

fn pip_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    pythons.sort();
    let in_packages = |python: PathBuf| {
        ["site-packages", "dist-packages"].map(|name| python.join(name).join("nvidia/nccl/lib"))
    };
    pythons.into_iter().flat_map(in_packages).collect()
}

#[test]
fn the_setting_stands_alone_and_otherwise_the_loader_comes_first() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    let installed =
        ["cuda/lib64", "conda/lib", "my venv/lib/python3.12/site-packages/nvidia/nccl/lib"].map(
            |folder| {
                std::fs::create_dir_all(at(folder)).unwrap();
                std::fs::write(at(folder).join(FILE), "").unwrap();
                at(folder).join(FILE)
            },
        );
    let search = |setting: &str| {
        let mut found = candidates(|name| match name {
            "LEANCOMM_NCCL_LIB" => Some(setting.into()),
            "CUDA_HOME" | "CUDA_PATH" => Some(at("cuda").into()),
            "CONDA_PREFIX" => Some(at("conda").into()),
            "PATH" => Some(at("my venv/bin").into()),
            _ => None,
        });
        found.retain(|file| !file.starts_with("/usr"));
        found
    };
    assert_eq!(search(" "), [&[FILE.into()], &installed[..]].concat());
    assert_eq!(search(&format!(" {}\r", at("conda/lib").display())), installed[1..2]);
    assert_eq!(search("/opt/other.so"), [Path::new("/opt/other.so")]);
}
