# Source this file to build and run against the SDK that it lies in.

if [ -n "${BASH_VERSION-}" ]; then
    hccl_script=$BASH_SOURCE
elif [ -n "${ZSH_VERSION-}" ]; then
    eval 'hccl_script=${(%):-%x}'
else
    # Other shells do not tell a sourced file its name, but they hold it open.
    read -r hccl_shell hccl_script < /proc/self/stat
    hccl_script=$(readlink "/proc/$hccl_shell/fd/"* | grep '/set_env\.sh$' | tail -n 1)
fi
ASCEND_HOME_PATH=$(dirname -- "$(readlink -f -- "$hccl_script")")
unset hccl_script hccl_shell

export ASCEND_HOME_PATH
export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH"
export ASCEND_HOME="$ASCEND_HOME_PATH"
export PATH="$ASCEND_HOME_PATH/bin${PATH:+:$PATH}"
export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export PKG_CONFIG_PATH="$ASCEND_HOME_PATH/lib64/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}"
export CMAKE_PREFIX_PATH="$ASCEND_HOME_PATH${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
