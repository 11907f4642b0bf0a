//! Gives the library one name in the dynamic loader, whichever of its file names a program linked.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhccl.so");
    // Its threads and thread-local destructors must not outlive its code after a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
