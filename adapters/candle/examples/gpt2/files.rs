//! Finding a model's files, in a folder or on the Hugging Face Hub.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The path of the file `name` of `model`, which is a folder or else a name on the Hub.
pub fn find(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Path::new(model).join(name);
        ensure!(path.is_file(), "the folder {model} has no {name}");
        return Ok(path);
    }
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    ensure!(
        model.split('/').count() <= 2 && model.split('/').all(is_word),
        "{model:?} is neither a folder nor a name on the Hub, such as distilbert/distilgpt2"
    );
    let cache = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache
        .context("there is no home folder for downloads; set XDG_CACHE_HOME")?
        .join("leancomm")
        .join(model);
    let path = folder.join(name);
    if !path.is_file() {
        download(model, name, &folder).with_context(|| {
            format!("cannot download {name} of {model} into {}", folder.display())
        })?;
    }
    Ok(path)
}

/// Of the ranks that share the folder, the first downloads and the others wait.
fn download(model: &str, name: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    if folder.join(name).is_file() {
        return Ok(());
    }
    let hub = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    let url = format!("{}/{model}/resolve/main/{name}", hub.trim_end_matches('/'));
    eprintln!("downloading {url}");
    let agent = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .timeout_recv_body(Some(Duration::from_secs(3600)));
    let (mut body, unfinished) =
        (agent.build().new_agent().get(url).call()?.into_body(), folder.join("unfinished"));
    std::io::copy(&mut body.as_reader(), &mut File::create(&unfinished)?)?;
    Ok(fs::rename(unfinished, folder.join(name))?)
}
