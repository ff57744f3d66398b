include(CTest)

# Like Slicer's, this copies the listed files, and no others, into one directory for all modules.
function(slicerMacroBuildScriptedModule)
  cmake_parse_arguments(MY WITH_GENERIC_TESTS NAME "SCRIPTS;RESOURCES" ${ARGN})
  if(MY_UNPARSED_ARGUMENTS OR NOT MY_NAME OR NOT MY_SCRIPTS)
    message(FATAL_ERROR "Wrong arguments: ${ARGN}")
  endif()
  foreach(file IN LISTS MY_SCRIPTS MY_RESOURCES)
    set(copy ${CMAKE_BINARY_DIR}/${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/${file})
    configure_file(${file} ${copy} COPYONLY)
    get_filename_component(directory ${file} DIRECTORY)
    install(FILES ${copy} DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/${directory})
  endforeach()
endfunction()

# Runs the module's test in the test host, from the installed tree, as the workflow runs it in Slicer.
function(slicer_add_python_unittest)
  cmake_parse_arguments(MY "" SCRIPT "" ${ARGN})
  get_filename_component(module ${MY_SCRIPT} NAME_WE)
  add_test(NAME py_${module} COMMAND ${HOST_PYTHON} -m slicer_host --exit-after-startup
    --additional-module-paths ${CMAKE_INSTALL_PREFIX}/${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}
    --python-script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../self_test_runner.py -- ${module} ${CMAKE_BINARY_DIR})
endfunction()
