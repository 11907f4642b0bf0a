//! The variables that say what to do when a connection breaks.

use std::time::Duration;

use hcomm::{Healing, Retry};

use super::variables::Variables;

const ENABLE: &str = "HCCL_OP_RETRY_ENABLE";
const PARAMS: &str = "HCCL_OP_RETRY_PARAMS";

pub(super) fn read(variables: &Variables) -> Healing {
    let number = |name, key| variables.entry(name, key)?.parse::<u32>().ok();
    let time = |key, default| Duration::from_millis(number(PARAMS, key).unwrap_or(default).into());
    let retry = |level| match (number(ENABLE, level), variables.text(PARAMS)) {
        (Some(0), _) => Retry::Never,
        (_, None) => Retry::UntilTimeout,
        (_, Some(_)) => Retry::Counted {
            attempts: number(PARAMS, "maxcnt").unwrap_or(1),
            hold: time("holdtime", 5000),
            interval: time("intervaltime", 1000),
        },
    };
    let timeout = match variables.number("HCCL_LINK_TIMEOUT") {
        None => Healing::default().timeout,
        Some(0) => Duration::MAX,
        Some(seconds) => Duration::from_secs(seconds),
    };
    Healing { timeout, within_pod: retry("l1"), between_pods: retry("l2") }
}

pub(super) fn is_retry_set(variables: &Variables) -> bool {
    variables.text(ENABLE).or(variables.text(PARAMS)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healing(environment: &[(&str, &str)]) -> (Healing, bool) {
        let lookup = |name: &str| Some(environment.iter().find(|it| it.0 == name)?.1.to_owned());
        let variables = Variables::read(lookup).unwrap();
        (read(&variables), is_retry_set(&variables))
    }

    #[test]
    fn a_level_heals_unless_it_is_switched_off() {
        assert_eq!(healing(&[]), (Healing::default(), false));
        assert_eq!(healing(&[(ENABLE, "L0:0, L1:1")]), (Healing::default(), true));
        let only_within = Healing { between_pods: Retry::Never, ..Healing::default() };
        assert_eq!(healing(&[(ENABLE, "L2:0")]).0, only_within);
    }

    #[test]
    fn parameters_that_are_left_out_take_hccls_defaults() {
        let counted = |attempts, hold, interval| Retry::Counted {
            attempts,
            hold: Duration::from_millis(hold),
            interval: Duration::from_millis(interval),
        };
        let (found, _) = healing(&[(ENABLE, "L1:0"), (PARAMS, "MaxCnt:3")]);
        assert_eq!([found.within_pod, found.between_pods], [Retry::Never, counted(3, 5000, 1000)]);
        let (found, is_set) = healing(&[(PARAMS, "HoldTime:0, IntervalTime:7")]);
        assert_eq!((found.within_pod, is_set), (counted(1, 0, 7), true));
    }

    #[test]
    fn a_timeout_of_zero_is_none() {
        let timeout = |text| healing(&[("HCCL_LINK_TIMEOUT", text)]).0.timeout;
        assert_eq!([timeout("0"), timeout("9")], [Duration::MAX, Duration::from_secs(9)]);
    }
}
