//! What messages call a call.

use std::fmt::{self, Display};

use hcomm::{Envelope, Key};

use super::lane::{ON_GPU_STREAM, PAIRWISE, is_graph_lane};
use super::{Op, Pattern, Primitive, Signature};

/// A call as messages name it, such as "AllReduce #3" or "Recv #0 from rank 1 on lane 7".
pub(crate) struct CallName<'a>(pub &'a Envelope, pub Option<Pattern>);

impl Display for CallName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Key { lane, sequence, step, .. } = self.0.key;
        let number = sequence & !PAIRWISE;
        if let Some((primitive, notify)) = Primitive::from_fingerprint(self.0.fingerprint) {
            write!(f, "{primitive:?} #{number}")?;
            return notify.map_or(Ok(()), |notify| write!(f, " of notify {notify}"));
        }
        if step == ON_GPU_STREAM {
            f.write_str("its GPU stream's ")?;
        }
        match (self.1, Signature::from_fingerprint(self.0.fingerprint).map(|call| call.op)) {
            (Some(Pattern::Send { to }), _) => write!(f, "Send #{number} to rank {to}")?,
            (Some(Pattern::Recv { from }), _) => write!(f, "Recv #{number} from rank {from}")?,
            (Some(Pattern::RecvAny), _) => write!(f, "Recv #{number} from any rank")?,
            (_, Some(Op::SendRecv)) => write!(f, "Send/Recv #{number}")?,
            (_, Some(op)) => write!(f, "{op} #{number}")?,
            (_, None) => write!(f, "call #{number}")?,
        }
        match lane {
            0 => Ok(()),
            _ if is_graph_lane(lane) => write!(f, " in a graph"),
            _ => write!(f, " on lane {lane}"),
        }
    }
}
