//! `hccl test --device cuda`.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::harness::Job;

fn succeeds(words: &str) -> bool {
    let words = Vec::from_iter(words.split(' ').map(OsString::from));
    hccl_cli::main(&words, &[]) == ExitCode::SUCCESS
}

#[test]
fn it_checks_results_on_the_gpu() {
    Job::new(2, 1).run(|_| {
        for call in ["all-reduce -d bfp16", "reduce-scatter --in-place", "send-recv"] {
            assert!(succeeds(&format!("test {call} --device cuda -e 4K -n 2 -w 1")), "{call}");
        }
    });
}

#[test]
fn it_never_falls_back_on_the_processor() {
    Job::new(2, 1).variable("CUDA_VISIBLE_DEVICES", "").variable("HCCL_DEVICE", "cuda").run(|_| {
        assert!(succeeds("test -e 16 --device cpu"));
        assert!(!succeeds("test -e 16"));
    });
}

#[test]
fn it_refuses_options_that_are_for_the_processor() {
    Job::alone().run(|_| {
        for option in ["--memory plain", "-t 1", "--algorithm ring"] {
            assert!(!succeeds(&format!("test -e 16 --device cuda {option}")), "{option}");
        }
    });
}
