//! `HcclCommConfig`. It has grown with every release, so it is read as bytes, and only as far as
//! the size that it states.

use std::borrow::Cow;
use std::ffi::c_int;
use std::fmt::Display;

use hccl::Config;

use super::determinism;
use super::identity::NAME_BYTES;
use crate::failure::{Result, invalid, require};
use crate::pointers::In;

const MAGIC: u32 = 0xF0F0_F0F0;
const HEADER_BYTES: usize = 24;
const KNOWN_BYTES: usize = 2240;
/// A later release's struct may be longer, but a size beyond this is damage.
const PLAUSIBLE_BYTES: usize = 1 << 16;

const UNSET: u32 = u32::MAX;
const DEFAULT_WINDOW_GIBIBYTES: u64 = 16;

/// `HCCL_OP_EXPANSION_MODE` for each `hcclOpExpansionMode` from 1.
const EXPANSION_MODES: [&str; 7] =
    ["HOST", "AI_CPU", "AIV", "AIV_ONLY", "CCU_MS", "CCU_SCHED", "AI_CPU"];

/// What this crate keeps of a communicator's config, and hands down to those made from it.
#[derive(Clone, Copy)]
pub struct Inherited {
    /// The most that one symmetric window may be asked to hold.
    pub window_gibibytes: u64,
    /// An `HcclOpExpansionMode`.
    pub expansion_mode: c_int,
}

/// What a caller has asked of a new communicator.
pub struct Options {
    config: Config,
    /// Empty if it is to be generated.
    pub name: Vec<u8>,
    udi: String,
    pub inherited: Inherited,
}

impl Options {
    /// For a communicator that has no parent, before any config is read.
    pub fn of_process() -> Self {
        let mode = std::env::var("HCCL_OP_EXPANSION_MODE").unwrap_or_default();
        let mut options = Self::inherited(Inherited {
            window_gibibytes: DEFAULT_WINDOW_GIBIBYTES,
            expansion_mode: reported_mode(&mode),
        });
        if let Some(level) = determinism::chosen() {
            options.config = options.config.variable(determinism::VARIABLE, level);
        }
        options
    }

    /// For a sub-communicator, before any config is read. The `hccl` crate hands down the rest.
    pub fn inherited(inherited: Inherited) -> Self {
        Self { config: Config::new(), name: Vec::new(), udi: String::new(), inherited }
    }

    /// These options, overridden by the fields that are set in `config`.
    pub fn with(mut self, config: &In<u8>) -> Result<Self> {
        let fields = Fields::of(config)?;
        let word =
            |offset, initial| fields.at(offset).map(u32::from_ne_bytes).filter(|&n| n != initial);
        let wide =
            |offset, initial| fields.at(offset).map(u64::from_ne_bytes).filter(|&n| n != initial);

        // Ranks compare these three as they take effect, whether from field or variable.
        self.set_variable("HCCL_BUFFSIZE", word(24, UNSET));
        let level = word(28, UNSET).map(|n| determinism::spelling("hcclDeterministic", n.into()));
        self.set_variable(determinism::VARIABLE, level.transpose()?);
        self.set_variable("HCCL_ALGO", fields.text("hcclAlgo", 320, 1600)?);

        self.name = fields.string("hcclCommName", 32, NAME_BYTES)?.to_vec();
        self.agree_on("hcclCommName", fields.text("hcclCommName", 32, NAME_BYTES)?);
        self.udi = fields.text("hcclUdi", 160, 128)?.unwrap_or_default().into_owned();

        let mode = word(288, 0);
        let spelling = mode.map(expansion_mode).transpose()?;
        self.set_variable("HCCL_OP_EXPANSION_MODE", spelling);
        self.inherited.expansion_mode =
            spelling.map_or(self.inherited.expansion_mode, reported_mode);
        self.agree_on("hcclOpExpansionMode", mode);
        let (class, service_level) = (word(292, UNSET), word(296, UNSET));
        if let Some(class) = class {
            require!(class <= 255, "hcclRdmaTrafficClass is {class}; set it to 0 to 255");
        }
        // Unlike the variable, the field may have its two low bits set, which select nothing.
        self.set_variable("HCCL_RDMA_TC", class.map(|class| class & !3));
        self.agree_on("hcclRdmaTrafficClass", class);
        self.set_variable("HCCL_RDMA_SL", service_level);
        self.agree_on("hcclRdmaServiceLevel", service_level);
        // hcclWorldRankID, at 300, differs between ranks and only tunes Ascend's network.
        self.agree_on("hcclJobID", wide(304, 0));
        let [zero_copy] = fields.at(312).unwrap_or_default();
        require!(zero_copy <= 1, "aclGraphZeroCopyEnable is {zero_copy}; set it to 0 or 1");
        self.agree_on("aclGraphZeroCopyEnable", (zero_copy == 1).then_some(zero_copy));
        let timeout = word(316, UNSET).map(u32::cast_signed);
        self.set_variable("HCCL_EXEC_TIMEOUT", timeout);
        self.agree_on("hcclExecTimeOut", timeout);
        for (field, variable, offset, room) in [
            ("hcclRetryEnable", "HCCL_OP_RETRY_ENABLE", 1920, 50),
            ("hcclRetryParams", "HCCL_OP_RETRY_PARAMS", 1970, 128),
        ] {
            let text = fields.text(field, offset, room)?;
            self.set_variable(variable, text.as_ref());
            self.agree_on(field, text);
        }
        self.agree_on("hcclBufferName", fields.text("hcclBufferName", 2098, 128)?);
        self.agree_on("hcclQos", word(2228, UNSET));
        let window = wide(2232, DEFAULT_WINDOW_GIBIBYTES);
        self.agree_on("hcclSymWinMaxMemSizePerRank", window);
        self.inherited.window_gibibytes = window.unwrap_or(self.inherited.window_gibibytes);
        Ok(self)
    }

    /// The config of the communicator that is called `name`.
    pub fn config(&self, name: &[u8]) -> Config {
        let (config, name) = (self.config.clone(), String::from_utf8_lossy(name));
        match self.udi.as_str() {
            "" => config.name(name),
            udi => config.name(format!("{name} ({udi})")),
        }
    }

    fn set_variable(&mut self, variable: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.config = std::mem::take(&mut self.config).variable(variable, value);
        }
    }

    fn agree_on(&mut self, field: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.config = std::mem::take(&mut self.config).agree_on(field, value);
        }
    }
}

fn expansion_mode(mode: u32) -> Result<&'static str> {
    let spelling = EXPANSION_MODES.get(mode as usize - 1).copied();
    spelling.ok_or_else(|| invalid(format!("hcclOpExpansionMode is {mode}; set it to 0 to 7")))
}

/// The `HcclOpExpansionMode` for a value of the variable. Where it has none, that is the host's.
fn reported_mode(spelling: &str) -> c_int {
    match spelling.trim().to_ascii_uppercase().as_str() {
        "AI_CPU" | "AICPU_TS" => 0,
        "AIV" | "AIV_ONLY" => 1,
        "HOST_TS" => 3,
        _ => 2,
    }
}

/// The bytes of a config that can be trusted. A field that is not wholly among them is unset.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn of(config: &'a In<u8>) -> Result<Self> {
        // SAFETY: the C caller passes an `HcclCommConfig`, which in every release starts with these.
        let header = Self(unsafe { config.array("config", HEADER_BYTES) }?);
        let size = header.at(0).map_or(0, usize::from_ne_bytes);
        require!(
            header.at(8) == Some(MAGIC.to_ne_bytes())
                && (HEADER_BYTES..=PLAUSIBLE_BYTES).contains(&size),
            "config was never initialised, or is damaged; call HcclCommConfigInit on it first"
        );
        // SAFETY: the initialiser stored the struct's size beside the magic.
        Ok(Self(unsafe { config.array("config", size.min(KNOWN_BYTES)) }?))
    }

    fn at<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.0.get(offset..)?.first_chunk().copied()
    }

    fn string(&self, field: &str, offset: usize, room: usize) -> Result<&'a [u8]> {
        let Some(bytes) = self.0.get(offset..offset + room) else { return Ok(&[]) };
        let len = bytes.iter().position(|&byte| byte == 0).ok_or_else(|| {
            invalid(format!("{field} has no terminator; keep it to {} characters", room - 1))
        })?;
        Ok(&bytes[..len])
    }

    /// A string, unless it is empty.
    fn text(&self, field: &str, offset: usize, room: usize) -> Result<Option<Cow<'a, str>>> {
        let bytes = self.string(field, offset, room)?;
        Ok((!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes)))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommConfigCapability() -> u32 {
    const HCCL_COMM_CONFIG_RESERVED: u32 = 12;
    HCCL_COMM_CONFIG_RESERVED
}
