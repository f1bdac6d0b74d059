# Loaded into the shared shell. Until a person drives, bash reads the agent's lines from a socket,
# and its own output is discarded, which hides prompts and job notices.
# Descriptors 250 to 252 are the commands' stdin, stdout and stderr. 253 is the status socket
# (see sentinel.py), and 249 delivers secrets. `\builtin` bypasses aliases and functions.
exec 253<&0 250<&1 251>&1 252>&1 >/dev/null 2>&1
set +o history +H
history -c
export -n PS1
PS1='\u@\h:\w\$ '
unset HISTFILE

# These would truncate their lines at the terminal's width.
alias ps='COLUMNS=65535 ps' pstree='pstree -l' w='COLUMNS=512 w'
top() {
    if [[ " $*" =~ \ -[a-zA-Z0-9]*b ]]; then command top -w 512 "$@"; else command top "$@"; fi
}

# The DEBUG trap: reports each command, and the previous statuses. The last argument preserves $_.
readonly __codriver_step='{
\builtin printf "\0step %s %s %s %s %s %s;%s;%.300s\0cwd %s %s\0%.0s" "${__codriver_run-}" \
    "${__codriver_pid-}" "${BASHPID-}" "${__codriver_steps-}" "${#BASH_SOURCE[@]}" "${!:-0}" \
    "${PIPESTATUS[*]}" "${BASH_COMMAND-}" "${BASHPID-}" "${PWD-}" "${_-}" >&253 || ((1))
[[ $- != *v* && $((__codriver_pid = BASHPID, ++__codriver_steps)) -lt 10000 ]] ||
    \builtin trap - DEBUG
} 2>/dev/null'

# The RETURN trap. At the end of a command it saves `exec` redirections for the next one, and
# removes both traps, since they would slow the agent's own lines.
readonly __codriver_return='{
((${#BASH_SOURCE[@]} || !(__codriver_steps = 10000))) ||
    { \builtin trap - RETURN; __codriver_end_command; \command exec 250<&0 252>&9; }
} 9>&2 &>/dev/null; { ((${#BASH_SOURCE[@]})) || \command exec 251>&9; } 2>/dev/null 9>&1 >&2'

# SIGRTMAX aborts the command list, even in a shell that traps SIGINT.
readonly __codriver_abort='{
__codriver_end_command; \builtin trap - INT; PROMPT_COMMAND[99]=${PS0:+__codriver_report_prompt}
\builtin kill -INT $$
} &>/dev/null'

# A restore can replace the working directory with a new one at the same path.
__codriver_reenter_cwd() {
    builtin local OLDPWD
    [[ ${PWD-} != /* || . -ef $PWD ]] || builtin cd -- "$PWD" || ((1))
}

# Applies the records from secrets.py. The redirection hides them from `set -x`.
__codriver_export_secrets() {
    builtin local __codriver_record
    while builtin read -t 0 -u 249 && IFS= builtin read -r -d '' -u 249 __codriver_record; do
        if [[ $__codriver_record == *=* ]]; then
            builtin export -- "$__codriver_record"
        else
            builtin unset -v -- "$__codriver_record"
        fi || ((1))
    done
} 2>/dev/null

__codriver_begin_command() {
    __codriver_export_secrets
    __codriver_reenter_cwd
    # `git commit` and `git merge` must not open an editor for the model.
    [[ ${EDITOR+set} ]] || builtin export EDITOR=true
    builtin trap "$__codriver_abort" RTMAX
    __codriver_run=$1 __codriver_steps=0 __codriver_pid=$$
    [[ ! ${__codriver_errexit-} ]] || { __codriver_errexit=; builtin set -e; }
    builtin set -T
}

__codriver_set_status() {
    builtin return "$1"
}

# `set -e` must not end the shell over a timeout, or a status that the command was allowed to have.
__codriver_end_command() {
    [[ $- != *e* ]] || { __codriver_errexit=1; builtin set +e; }
}

# Gives a person the prompt.
__codriver_start_interactive() {
    __codriver_export_secrets
    builtin trap __codriver_export_secrets URG
    __codriver_reenter_cwd
    [[ ${EDITOR-} != true ]] || builtin unset EDITOR
    command exec <>"$1" >&0 2>&0
    # Backticks, because bash 5.2 fails to parse a trap that fires while it expands $(...).
    PS0='`__codriver_report_typed`'
    PROMPT_COMMAND[99]=__codriver_report_prompt
    builtin set -o emacs -o history +T
    # Releasing control interrupts the prompt, which would show as ^C.
    builtin bind 'set echo-control-characters off'
}

__codriver_report_typed() {
    builtin local status=$? entry="# a command whose text is unknown: the shell's history is off"
    [[ ! -o history ]] || entry=$(HISTTIMEFORMAT= builtin history 1)
    builtin printf '\0typed %s %s\0' "$status" "$entry" >&253
}

# Pending input on the socket means that the agent is regaining control.
__codriver_report_prompt() {
    builtin printf '\0prompt %s %s\0' "$?" "${PWD-}" >&253
    if builtin read -t 0 -u 253; then
        command exec <&253 &>/dev/null
        PS0=
        builtin set +o history
    else
        __codriver_export_secrets
        # PS0 reads each command from the history, so none may be left out of it.
        builtin unset HISTCONTROL HISTIGNORE
        [[ ${HISTSIZE-} != 0 ]] || HISTSIZE=1
    fi
}
readonly -f __codriver_{reenter_cwd,export_secrets,begin_command,set_status,end_command}
readonly -f __codriver_{start_interactive,report_typed,report_prompt}
trap "$__codriver_abort" RTMAX
