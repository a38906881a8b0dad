//! Each kernel against a plain loop over the ranks, bit for bit.

use half::{bf16, f16};

use crate::detect::supported;
use crate::kernel::Selector;
use crate::*;

const KINDS: [ReduceKind; 8] = {
    use ReduceKind::*;
    [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor]
};

/// An 8-bit float's value, by the formulas of OCP's specification.
fn decode(element: ElementType, bits: u8) -> f32 {
    let (mantissa_bits, bias) = if element == ElementType::F8E4M3 { (3, 7) } else { (2, 15) };
    let exponent = i32::from((bits & 0x7f) >> mantissa_bits);
    let fraction = f32::from(bits % (1 << mantissa_bits)) / f32::from(1u8 << mantissa_bits);
    let magnitude = match (element, bits & 0x7f) {
        (ElementType::F8E5M2, 0x7c) => f32::INFINITY,
        (ElementType::F8E5M2, 0x7d..) | (_, 0x7f) => f32::NAN,
        _ if exponent == 0 => fraction * 2f32.powi(1 - bias),
        _ => (1.0 + fraction) * 2f32.powi(exponent - bias),
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

/// The nearest 8-bit float, and of two the even one. Only a comparison can give an infinity.
fn encode(element: ElementType, op: ReduceKind, value: f32) -> u8 {
    let (largest, nan) = if element == ElementType::F8E4M3 { (0x7e, 0x7f) } else { (0x7b, 0x7e) };
    let all: [u8; 128] = std::array::from_fn(|bits| bits as u8);
    let rounds_past = |&bits: &u8| {
        let midpoint = (decode(element, bits) + decode(element, bits + 1)) / 2.0;
        value.abs() > midpoint || value.abs() == midpoint && bits % 2 == 1
    };
    let magnitude = match op {
        _ if value.is_nan() => return nan,
        ReduceKind::Min | ReduceKind::Max if value.is_infinite() => 0x7c,
        _ => all[..largest].partition_point(rounds_past) as u8,
    };
    u8::from(value.is_sign_negative()) << 7 | magnitude
}

/// Random bytes, rich in those that make zeros, infinities, NaNs and subnormals.
fn awkward_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    const AWKWARD: [u8; 10] = [0, 0, 0, 0x01, 0x3f, 0x7c, 0x7f, 0x80, 0xf0, 0xff];
    let rich = rng.bool();
    (0..len).map(|_| if rich { AWKWARD[rng.usize(..10)] } else { rng.u8(..) }).collect()
}

/// Runs the kernel from the byte `offset` on. Returns the inputs and, last, the output.
fn outcome(
    kernel: Kernel,
    inputs: &[Vec<u8>],
    offset: usize,
    write_back_except: Option<usize>,
) -> Vec<Vec<u8>> {
    let bytes = inputs[0].len() - offset;
    let mut buffers = inputs.to_vec();
    buffers.push(vec![0xaa; offset + bytes]);
    let pointers: Vec<_> = buffers.iter_mut().map(|buffer| buffer[offset..].as_mut_ptr()).collect();
    let (&output, inputs) = pointers.split_last().unwrap();
    // SAFETY: the buffers are distinct, and each has `bytes` bytes after its pointer.
    unsafe { kernel.run(&Reduction { inputs, output, bytes, write_back_except }) };
    buffers
}

/// One element's result, by the manual's rules, from each rank's bytes.
fn reference(element: ElementType, op: ReduceKind, inputs: &[&[u8]]) -> Vec<u8> {
    macro_rules! integer {
        ($ty:ty) => {{
            let values = inputs.iter().map(|&bytes| bytemuck::pod_read_unaligned::<$ty>(bytes));
            let result = values.reduce(|one, next| match op {
                ReduceKind::Sum | ReduceKind::Avg => one.wrapping_add(next),
                ReduceKind::Prod => one.wrapping_mul(next),
                ReduceKind::Min => one.min(next),
                ReduceKind::Max => one.max(next),
                ReduceKind::BitAnd => one & next,
                ReduceKind::BitOr => one | next,
                ReduceKind::BitXor => one ^ next,
            });
            result.unwrap().to_ne_bytes().to_vec()
        }};
    }
    macro_rules! float {
        ($ty:ty, $wide:ty, $widen:expr, $narrow:expr) => {{
            let values =
                inputs.iter().map(|&bytes| $widen(bytemuck::pod_read_unaligned::<$ty>(bytes)));
            let result = values.reduce(|one, next| match op {
                ReduceKind::Sum | ReduceKind::Avg => one + next,
                ReduceKind::Prod => one * next,
                _ if one.is_nan() || next.is_nan() => <$wide>::NAN,
                ReduceKind::Min => std::cmp::min_by(one, next, <$wide>::total_cmp),
                _ => std::cmp::max_by(one, next, <$wide>::total_cmp),
            });
            let result =
                result.unwrap() / if op == ReduceKind::Avg { inputs.len() as $wide } else { 1.0 };
            $narrow(if result.is_nan() { <$wide>::NAN } else { result }).to_ne_bytes().to_vec()
        }};
    }
    match element {
        ElementType::F16 => float!(f16, f32, f32::from, f16::from_f32_const),
        ElementType::Bf16 => float!(bf16, f32, f32::from, bf16::from_f32),
        ElementType::F32 => float!(f32, f32, f32::from, f32::from),
        ElementType::F64 => float!(f64, f64, f64::from, f64::from),
        ElementType::F8E4M3 | ElementType::F8E5M2 => {
            float!(u8, f32, |bits| decode(element, bits), |value| encode(element, op, value))
        }
        ElementType::I8 => integer!(i8),
        ElementType::U8 | ElementType::Bool => integer!(u8),
        ElementType::I16 => integer!(i16),
        ElementType::U16 => integer!(u16),
        ElementType::I32 => integer!(i32),
        ElementType::U32 => integer!(u32),
        ElementType::I64 => integer!(i64),
        ElementType::U64 => integer!(u64),
    }
}

fn assert_matches_reference(name: &str, selector: Selector) {
    let mut rng = fastrand::Rng::with_seed(7);
    for &element in ElementType::ALL {
        for op in KINDS.into_iter().filter(|&op| element.has(op)) {
            for count in (0..=150).chain([4099]) {
                let (ranks, offset) = (rng.usize(1..=8), rng.usize(..64));
                let len = offset + count * element.bytes();
                let inputs: Vec<_> = (0..ranks).map(|_| awkward_bytes(&mut rng, len)).collect();
                let spared = rng.bool().then(|| rng.usize(..ranks));
                let result = (offset..len).step_by(element.bytes()).flat_map(|start| {
                    let each: Vec<_> =
                        inputs.iter().map(|input| &input[start..][..element.bytes()]).collect();
                    reference(element, op, &each)
                });
                let result: Vec<_> = result.collect();
                let mut expected = [&inputs[..], &[vec![0xaa; len]]].concat();
                for (index, buffer) in expected.iter_mut().enumerate() {
                    if index == ranks || spared.is_some_and(|spared| spared != index) {
                        buffer[offset..].copy_from_slice(&result);
                    }
                }
                assert!(
                    outcome(selector(element, op), &inputs, offset, spared) == expected,
                    "{name}: {op:?} of {count} x {element} over {ranks} ranks"
                );
            }
        }
    }
}

#[test]
fn every_kernel_of_this_processor_matches_a_plain_loop() {
    supported().for_each(|(name, selector)| assert_matches_reference(name, selector));
}

#[test]
#[ignore = "needs a processor with AVX-512"]
fn avx512_matches_a_plain_loop() {
    let (name, selector) = supported().find(|set| set.0 == "avx512").expect("no AVX-512 here");
    assert_matches_reference(name, selector);
}

#[test]
fn sixteen_bit_sums_round_as_half_does() {
    let every: Vec<u16> = (0..=u16::MAX).collect();
    let mut shuffled = every.clone();
    fastrand::Rng::with_seed(7).shuffle(&mut shuffled);
    let inputs = [&every, &shuffled].map(|values| bytemuck::cast_slice(values).to_vec());
    let canonical = |sum: f32| if sum.is_nan() { f32::from_bits(0x7fc0_0000) } else { sum };

    for (name, selector) in supported() {
        let sums = |element| {
            let output = &outcome(selector(element, ReduceKind::Sum), &inputs, 0, None)[2];
            bytemuck::pod_collect_to_vec::<u8, u16>(output)
        };
        let (halves, brains) = (sums(ElementType::F16), sums(ElementType::Bf16));
        for (index, (&a, &b)) in every.iter().zip(&shuffled).enumerate() {
            let sum = f16::from_bits(a).to_f32_const() + f16::from_bits(b).to_f32_const();
            assert_eq!(halves[index], f16::from_f32_const(canonical(sum)).to_bits(), "{name}");
            let sum = bf16::from_bits(a).to_f32() + bf16::from_bits(b).to_f32();
            assert_eq!(brains[index], bf16::from_f32(canonical(sum)).to_bits(), "{name}");
        }
    }
}

#[test]
fn eight_bit_floats_round_to_even_and_saturate_for_every_pair() {
    let (e4m3, e5m2) = (ElementType::F8E4M3, ElementType::F8E5M2);
    // The largest and the least values that the specification lists.
    assert_eq!([decode(e4m3, 0x7e), decode(e4m3, 1)], [448.0, 2f32.powi(-9)]);
    assert_eq!([decode(e5m2, 0x7b), decode(e5m2, 1)], [57_344.0, 2f32.powi(-16)]);
    let inputs = [0, 1].map(|byte| (0..=u16::MAX).map(|pair| pair.to_le_bytes()[byte]).collect());
    for element in [e4m3, e5m2] {
        for op in KINDS.into_iter().filter(|&op| element.has(op)) {
            let pairs = (0..=u16::MAX).map(u16::to_le_bytes);
            let expected: Vec<_> =
                pairs.flat_map(|[a, b]| reference(element, op, &[&[a], &[b]])).collect();
            for (name, selector) in supported() {
                let output = &outcome(selector(element, op), &inputs, 0, None)[2];
                assert!(*output == expected, "{name}: {op:?} of {element}");
            }
        }
    }
}

#[test]
fn copies_change_exactly_their_bytes() {
    let mut rng = fastrand::Rng::with_seed(7);
    let source: Vec<u8> = (0..3000).map(|_| rng.u8(1..)).collect();
    for (bytes, copy) in
        (2040..2320).flat_map(|bytes| [copy, copy_past_cache].map(|copy| (bytes, copy)))
    {
        let (from, to) = (rng.usize(..128), rng.usize(..128));
        let (mut copied, mut expected) = (vec![0; 3000], vec![0; 3000]);
        expected[to..][..bytes].copy_from_slice(&source[from..][..bytes]);
        // SAFETY: the same ranges were just indexed.
        unsafe { copy(source[from..].as_ptr(), copied[to..].as_mut_ptr(), bytes) };
        assert!(copied == expected, "{bytes} bytes from {from} to {to}");
    }
}
