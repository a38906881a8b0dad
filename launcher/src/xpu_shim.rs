//! `leancomm xpu-shim`: compiling the shim against the user's SDK.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use leancomm_sys::xpu::{self, Shim};

const HEADER_FOLDERS: [&str; 3] = ["include", "include/xpu", "."];
const LIBRARY_FOLDERS: [&str; 4] = ["so", "lib", "lib64", "."];

#[derive(clap::Args)]
pub struct Options {
    /// A folder with the SDK's include and so (or lib) folders, or with folders that have them. Repeat it if the runtime and BKCL lie apart
    #[arg(long, value_name = "FOLDER", required = true)]
    sdk: Vec<PathBuf>,
    /// The shim's file, or its folder [default: where leancomm looks for it]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<u8> {
    let output = options.output.as_deref().map(xpu::file_at).or_else(xpu::default_path);
    let output = output.context("HOME is not set; pass --output")?;
    compile(&Sdk::at(&options.sdk)?, &output)?;

    // The machine that builds it may lack the driver.
    let mut lines = match Shim::open(&output) {
        Ok(shim) => shim.describe(),
        Err(error) => {
            crate::console::report(&format!("it is built, but does not load here: {}", error.0));
            vec![("XPU shim", output.display().to_string())]
        }
    };
    let built = output.canonicalize()?;
    if xpu::default_path().and_then(|file| file.canonicalize().ok()).as_ref() != Some(&built) {
        lines.push(("to use it", format!("set LEANCOMM_XPU_SHIM to {}", built.display())));
    }
    let print = |(topic, finding): &(&str, String)| {
        writeln!(io::stdout(), "{}", crate::doctor::row(topic, finding))
    };
    crate::console::unless_closed(lines.iter().try_for_each(print))?;
    Ok(0)
}

struct Sdk {
    given: Vec<PathBuf>,
    /// The folders in those: the runtime and BKCL often lie side by side.
    within: Vec<PathBuf>,
}

impl Sdk {
    fn at(folders: &[PathBuf]) -> Result<Self> {
        let mut within = Vec::new();
        for folder in folders {
            let entries = fs::read_dir(folder)
                .with_context(|| format!("cannot open the folder {}", folder.display()))?;
            within.extend(entries.flatten().map(|entry| entry.path()));
        }
        within.sort();
        Ok(Self { given: folders.to_vec(), within })
    }

    /// The folder that has the file `name`, and the file's size.
    fn find(&self, name: &str, subfolders: &[&str]) -> Result<(PathBuf, usize)> {
        let in_root = |root: &PathBuf| {
            let mut folders = subfolders.iter().map(|subfolder| root.join(subfolder));
            folders.find(|folder| folder.join(name).is_file())?.canonicalize().ok()
        };
        let in_all = |roots: &Vec<_>| Vec::from_iter(roots.iter().filter_map(in_root));
        let found = [&self.given, &self.within].into_iter().map(in_all).find(|it| !it.is_empty());
        let folders = found.with_context(|| {
            let searched = Vec::from_iter(self.given.iter().map(|root| root.to_string_lossy()));
            format!(
                "found no {name} in {}; pass the folder that has it with --sdk, which can be repeated",
                searched.join(" or ")
            )
        })?;
        let read = |folder: &Path| {
            fs::read(folder.join(name))
                .with_context(|| format!("cannot read {name} in {}", folder.display()))
        };
        let first = read(&folders[0])?;
        for other in &folders[1..] {
            ensure!(
                read(other)? == first,
                "{} and {} have different versions of {name}; pass the folders of one SDK only",
                folders[0].display(),
                other.display()
            );
        }
        Ok((folders[0].clone(), first.len()))
    }

    fn flags(&self) -> Result<Vec<OsString>> {
        let mut flags = vec![format!("-DSHIM_VERSION={}", xpu::VERSION).into()];
        for header in ["bkcl.h", "xpu/runtime.h"] {
            flags.extend(["-I".into(), self.find(header, &HEADER_FOLDERS)?.0.into()]);
        }
        for (name, size) in [("libbkcl.so", "LIBRARY_BYTES"), ("libxpurt.so", "RUNTIME_BYTES")] {
            let (folder, bytes) = self.find(name, &LIBRARY_FOLDERS)?;
            ensure!(
                !folder.as_os_str().as_bytes().iter().any(|byte| b":$".contains(byte)),
                "the loader cannot search {}, as its path has a : or a $",
                folder.display()
            );
            flags.extend([format!("-D{size}={bytes}").into(), format!("-l:{name}").into()]);
            flags.extend(["-L".into(), folder.clone().into()]);
            flags.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), folder.into()]);
        }
        // The old kind of search path serves the SDK's own dependencies too.
        flags.extend(["-Wl,--disable-new-dtags".into(), "-Wl,-z,defs".into()]);
        Ok(flags)
    }
}

/// The words of a variable, as `make` takes them.
fn words(name: &str) -> Vec<String> {
    std::env::var(name).unwrap_or_default().split_whitespace().map(String::from).collect()
}

/// A failure leaves an earlier `output` as it was.
fn compile(sdk: &Sdk, output: &Path) -> Result<()> {
    let (flags, folder) = (sdk.flags()?, output.parent().unwrap_or(Path::new(".")));
    // Renamed in the end, so that a running job keeps its file, and several hosts may build at once.
    let unfinished = fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempdir_in(folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    let built = unfinished.path().join(xpu::FILE);

    let mut compiler = words("CXX").into_iter();
    let program = compiler.next().unwrap_or("c++".to_owned());
    let mut child = Command::new(&program)
        .args(compiler)
        .args(["-O2", "-shared", "-fPIC"])
        .args(words("CXXFLAGS"))
        .args(["-x", "c++", "-", "-x", "none", "-o"])
        .arg(&built)
        .args(flags)
        .stdin(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start the compiler {program}; install g++, or set CXX"))?;
    // A compiler that stops reading has failed, and says why.
    let source = format!("#line 1 \"shim.cc\"\n{}", xpu::SOURCE);
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(source.as_bytes()));
    ensure!(child.wait()?.success(), "{program} cannot compile the shim against this SDK");
    fs::rename(built, output).with_context(|| format!("cannot write {}", output.display()))
}
