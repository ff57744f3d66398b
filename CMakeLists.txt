cmake_minimum_required(VERSION 3.28)
project(CranioShape)

# The catalog reads these as text: no variables, and no semicolons, which would end a value.
set(EXTENSION_HOMEPAGE "https://github.com/CranioShape/SlicerCranioShape#readme")
set(EXTENSION_CONTRIBUTORS "The CranioShape developers")
set(EXTENSION_DESCRIPTION "Statistical shape models from raw 3D head photographs, and sampled implants with a variance map for skulls and mandibles. For research only. The implant weights are for non-commercial use.")
set(EXTENSION_ICONURL "https://raw.githubusercontent.com/CranioShape/SlicerCranioShape/main/Resources/CranioShape.png")
set(EXTENSION_SCREENSHOTURLS "https://raw.githubusercontent.com/CranioShape/SlicerCranioShape/main/Resources/trace-modes.png https://raw.githubusercontent.com/CranioShape/SlicerCranioShape/main/Resources/implant-variance.png")
set(EXTENSION_DEPENDS "NA")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(Logic)
add_subdirectory(TRACE)
add_subdirectory(ImplantCompletion)
install(FILES LICENSE NOTICE
  DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/cranioshape COMPONENT RuntimeLibraries)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
