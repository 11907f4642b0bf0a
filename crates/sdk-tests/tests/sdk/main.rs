//! The SDK as its users meet it. The programs are in `c/` and in the project's `examples/c`.

mod examples;
mod interface;
mod layout;
mod logs;
mod operators;
mod scenarios;
mod start_up;
mod support;
mod tester;
mod traces;
