//! The flags that describe a cluster's links.

use std::time::Duration;

use hccl::plan::{Cluster, Tier};

use crate::test::parse_size;

#[derive(clap::Args)]
#[command(next_help_heading = "Links, which change the times but not the choice")]
pub struct LinkOptions {
    /// Gbit/s of each server's link, which its ranks share [default: 10]
    #[arg(long, value_name = "GBIT", value_parser = parse_gigabits)]
    network_gbit: Option<f64>,
    /// Microseconds from one server to another [default: 15]
    #[arg(long, value_name = "US", value_parser = parse_microseconds)]
    network_latency_us: Option<Duration>,
    /// Bytes that a server's link carries at once after a pause, as under `tc tbf` [default: none]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    network_burst: Option<usize>,
    /// Microseconds of a rank's time to send or receive a network message [default: 5]
    #[arg(long, value_name = "US", value_parser = parse_microseconds)]
    message_us: Option<Duration>,
    /// Gbit/s of each super pod's link, which its servers share [default: 40]
    #[arg(long, value_name = "GBIT", value_parser = parse_gigabits)]
    pod_gbit: Option<f64>,
    /// Microseconds from one super pod to another [default: 50]
    #[arg(long, value_name = "US", value_parser = parse_microseconds)]
    pod_latency_us: Option<Duration>,
    /// Gbit/s of each domain's link to the rest of its server, which its ranks share [default: 160]
    #[arg(long, value_name = "GBIT", value_parser = parse_gigabits)]
    domain_gbit: Option<f64>,
    /// Microseconds from one domain of a server to another [default: 1]
    #[arg(long, value_name = "US", value_parser = parse_microseconds)]
    domain_latency_us: Option<Duration>,
    /// Gbit/s at which a rank copies or reduces [default: 40]
    #[arg(long, value_name = "GBIT", value_parser = parse_gigabits)]
    memory_gbit: Option<f64>,
    /// Microseconds from one rank of a server to another [default: 0.5]
    #[arg(long, value_name = "US", value_parser = parse_microseconds)]
    memory_latency_us: Option<Duration>,
}

impl LinkOptions {
    pub fn apply(&self, mut cluster: Cluster) -> Cluster {
        for (tier, bandwidth, latency, overhead) in [
            (Tier::Memory, self.memory_gbit, self.memory_latency_us, None),
            (Tier::Domain, self.domain_gbit, self.domain_latency_us, None),
            (Tier::Network, self.network_gbit, self.network_latency_us, self.message_us),
            (Tier::Pod, self.pod_gbit, self.pod_latency_us, self.message_us),
        ] {
            if let Some(gigabits) = bandwidth {
                cluster = cluster.bandwidth(tier, gigabits * 1e9 / 8.0);
            }
            if let Some(latency) = latency {
                cluster = cluster.latency(tier, latency);
            }
            if let Some(overhead) = overhead {
                cluster = cluster.overhead(tier, overhead);
            }
        }
        cluster.network_burst(self.network_burst.unwrap_or(0))
    }
}

fn parse_gigabits(text: &str) -> Result<f64, &'static str> {
    let gigabits = text.parse::<f64>().ok().filter(|speed| speed.is_finite() && *speed > 0.0);
    gigabits.ok_or("give a number of Gbit/s above 0, such as 100 or 0.1")
}

fn parse_microseconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse::<f64>().ok().and_then(|us| Duration::try_from_secs_f64(us / 1e6).ok());
    time.ok_or("give a number of microseconds, such as 20 or 0.5")
}
