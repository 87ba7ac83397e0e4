//! Files and parsers under damage. Exchange with other libraries is tested from Python.

use std::collections::BTreeMap;

use unipool::io::{self, GgufValue, Input, Output};
use unipool::transforms::{Exporter, ImportedFunction};
use unipool::{Array, Device, Dtype, Result, eval, ops};

use crate::support::{Dice, alone, floats, values};

fn written(save: impl FnOnce(Output) -> Result<()>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    save(Output::Writer(&mut bytes)).map(|()| bytes)
}

type Load = fn(Input) -> Result<Vec<Array>>;

fn arrays(named: io::Named<Array>) -> Vec<Array> {
    named.into_iter().map(|(_, array)| array).collect()
}

/// A file of each format that gives `[1, 2, 3]`, and how to load it.
fn samples() -> Result<Vec<(Vec<u8>, Load)>> {
    let named = [("x".to_owned(), floats(&[1.0, 2.0, 3.0]))];
    let metadata = [("names".to_owned(), GgufValue::Strings(vec!["a".to_owned()]))];
    let mut exporter = Exporter::new(false, None);
    exporter.trace(|x, _| Ok(vec![ops::add(&x[0], &named[0].1)?]), &[floats(&[0.0])], &[])?;
    Ok(vec![
        (written(|to| io::save_npy(to, &named[0].1))?, |from| Ok(vec![io::load_npy(from)?])),
        (written(|to| io::save_npz(to, &named, false))?, |from| io::load_npz(from).map(arrays)),
        (written(|to| io::save_npz(to, &named, true))?, |from| io::load_npz(from).map(arrays)),
        (written(|to| io::save_safetensors(to, &named, &BTreeMap::new()))?, |from| {
            Ok(arrays(io::load_safetensors(from)?.0))
        }),
        (written(|to| io::save_gguf(to, &named, &metadata))?, |from| Ok(arrays(io::load_gguf(from)?.0))),
        (written(|to| exporter.save(to))?, |from| ImportedFunction::load(from)?.call(&[floats(&[0.0])], &[])),
    ])
}

#[test]
fn a_file_cut_anywhere_is_refused_or_whole() -> Result<()> {
    let _alone = (alone(), unipool::default_stream(Device::Cpu)?.enter());
    for (bytes, load) in samples()? {
        assert_eq!(values(&load(Input::Bytes(bytes.clone()))?[0]), [1.0, 2.0, 3.0]);
        for length in 0..bytes.len() {
            match load(Input::Bytes(bytes[..length].to_vec())) {
                Ok(arrays) => assert_eq!(values(&arrays[0]), [1.0, 2.0, 3.0]),
                Err(error) => {
                    assert!(error.to_string().starts_with("[load] Cannot read the file object: "), "{error}")
                }
            }
        }
    }
    Ok(())
}

#[test]
fn damaged_files_neither_panic_nor_take_much_memory() -> Result<()> {
    let _alone = (alone(), unipool::default_stream(Device::Cpu)?.enter());
    let (mut dice, mut refused) = (Dice(1), 0);
    unipool::pool::reset_peak_memory();
    let before = unipool::pool::active_memory();
    for (bytes, load) in samples()? {
        for _ in 0..3000 {
            let mut damaged = bytes.clone();
            for _ in 0..=dice.below(3) {
                let any = dice.below(256) as u8;
                damaged[dice.below(bytes.len())] = dice.pick(&[0, 1, 0x7f, 0xff, b'9', b',', any]);
            }
            let outcome = load(Input::Bytes(damaged)).and_then(|arrays| eval(&arrays));
            assert!(
                !outcome.as_ref().is_err_and(|error| error.to_string().contains("Internal error")),
                "{outcome:?}"
            );
            refused += usize::from(outcome.is_err());
        }
    }
    assert!(refused > 9000 && unipool::pool::peak_memory() < before + (1 << 20));
    Ok(())
}

#[test]
fn random_subscripts_give_a_result_or_an_error() -> Result<()> {
    let _alone = (alone(), unipool::default_stream(Device::Cpu)?.enter());
    let operands = [ops::ones(&[2, 2], Dtype::F32)?, ops::ones(&[1, 2], Dtype::F32)?];
    let (mut dice, mut valid) = (Dice(2), 0);
    for _ in 0..50_000 {
        let subscripts: String = (0..dice.below(9))
            .map(|_| dice.pick(&["i", "j", "ij", "k", ",", "->", "...", ".", "é"]))
            .collect();
        if let Ok(result) = ops::einsum(&subscripts, &operands[..=dice.below(2)]) {
            assert!(values(&result).iter().all(|&sum| [1.0, 2.0, 4.0, 8.0].contains(&sum)), "{subscripts}");
            valid += 1;
        }
    }
    assert!(valid > 500);
    Ok(())
}

#[test]
fn a_failed_save_leaves_the_old_file() -> Result<()> {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    io::save_npy(&path, &floats(&[1.0]))?;
    assert!(io::save_npy(&path, &ops::ones(&[1 << 46], Dtype::F32)?).is_err());
    assert_eq!(values(&io::load_npy(&path)?), [1.0]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    Ok(())
}

/// Python wrote this file in format version 1, which every release must go on reading.
#[test]
fn a_function_exported_from_python_runs() -> Result<()> {
    let _alone = alone();
    let function = ImportedFunction::load(Input::Bytes(include_bytes!("../data/version1.fn").to_vec()))?;
    let x = Array::from_slice(&[3.0f32, 1.0, 2.0, 0.0, -1.0, 0.0], &[2, 3])?;
    let results = function.call(&[x], &[("scale".to_owned(), Array::constant(2.0f32)?)])?;
    assert_eq!(values(&results[0]), [1.0, 3.0, 23.0, 25.0, 3.0, 1.0]);
    assert_eq!(function.metadata(), Some("from Python"));
    Ok(())
}
