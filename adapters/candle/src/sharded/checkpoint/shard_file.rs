//! One rank's safetensors file.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use safetensors::tensor::Metadata;

use super::failure::{Outcome, could_not, damaged};
use super::manifest::{Piece, Shard};
use crate::bytes;

/// The limit of the safetensors format.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub fn path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.safetensors"))
}

/// A contiguous vector on the CPU. candle's own view copies element by element.
struct HostVector(Tensor);

impl HostVector {
    fn with_bytes<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        bytes::with_cpu(&self.0, read).expect("a piece is contiguous")
    }
}

impl safetensors::View for HostVector {
    fn dtype(&self) -> safetensors::Dtype {
        self.0.dtype().into()
    }

    fn shape(&self) -> &[usize] {
        self.0.dims()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.with_bytes(<[u8]>::to_vec).into()
    }

    fn data_len(&self) -> usize {
        self.with_bytes(<[u8]>::len)
    }
}

/// Each of `tensors` has its name in the file, and its place in the whole.
pub fn write(path: &Path, tensors: Vec<(String, Range<usize>, Tensor)>) -> Outcome<Shard> {
    let (mut pieces, mut vectors) = (BTreeMap::new(), Vec::new());
    for (name, Range { start, end }, tensor) in tensors {
        let vector = HostVector(tensor.to_device(&Device::Cpu).map_err(could_not("write", path))?);
        let (dtype, crc32) = (tensor.dtype().as_str().into(), vector.with_bytes(crc32fast::hash));
        pieces.insert(name.clone(), Piece { start, end, dtype, crc32 });
        vectors.push((name, vector));
    }
    safetensors::serialize_to_file(vectors, None, path).map_err(could_not("write", path))?;
    let finish = || {
        // safetensors leaves the file to its owner alone, whatever the umask.
        let (file, mode) =
            (File::open(path)?, path.with_file_name(".").metadata()?.permissions().mode());
        let _ = file.set_permissions(Permissions::from_mode(mode & 0o666));
        file.sync_all().and_then(|()| file.metadata())
    };
    Ok(Shard { bytes: finish().map_err(could_not("write", path))?.len(), pieces })
}

/// Reads single tensors, as a rank may need only a few of a file's.
pub struct Reader {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Reader {
    pub fn open(path: PathBuf, shard: &Shard) -> Outcome<Self> {
        let file = File::open(&path).map_err(could_not("open", &path))?;
        let len = file.metadata().map_err(could_not("read", &path))?.len();
        if len != shard.bytes {
            return Err(damaged(&path, format!("it has {len} bytes, and not {}", shard.bytes)));
        }
        let mut header_len = [0; 8];
        file.read_exact_at(&mut header_len, 0).map_err(could_not("read", &path))?;
        let header_len = u64::from_le_bytes(header_len);
        if header_len > MOST_HEADER_BYTES.min(len - 8) {
            return Err(damaged(&path, "its header's length is wrong"));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8).map_err(could_not("read", &path))?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|it| damaged(&path, it))?;
        if header.data_len() as u64 != len - 8 - header_len {
            return Err(damaged(&path, "its header does not fit its size"));
        }
        Ok(Self { path, file, header, data_start: 8 + header_len })
    }

    /// The elements `wanted` of the whole, which lie within `piece`.
    pub fn read(&self, name: &str, piece: &Piece, wanted: Range<usize>) -> Outcome<Tensor> {
        let path = &self.path;
        let found = self.header.info(name).and_then(|info| {
            let dtype = DType::try_from(info.dtype).ok().filter(|it| it.as_str() == piece.dtype)?;
            let fits = info.shape == [piece.end - piece.start] && !bytes::is_packed(dtype);
            fits.then_some((dtype, info.data_offsets))
        });
        let (dtype, (start, end)) =
            found.ok_or_else(|| damaged(path, format!("{name:?} is missing or has changed")))?;
        let mut data: Vec<u8> = bytes::zeroed(end - start).map_err(could_not("read", path))?;
        let read = self.file.read_exact_at(&mut data, self.data_start + start as u64);
        read.map_err(could_not("read", path))?;
        if crc32fast::hash(&data) != piece.crc32 {
            return Err(damaged(path, format!("the checksum of {name:?} is wrong")));
        }
        let [from, to] =
            [wanted.start, wanted.end].map(|at| (at - piece.start) * dtype.size_in_bytes());
        Tensor::from_raw_buffer(&data[from..to], dtype, &[wanted.len()], &Device::Cpu)
            .map_err(could_not("read", path))
    }
}
